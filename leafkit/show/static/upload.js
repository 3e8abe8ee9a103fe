// Front end of ChunkedUpload. The kernel requests one chunk at a time; see upload.py.
function render({ model, el }) {
  const input = Object.assign(document.createElement("input"), { type: "file", hidden: true });
  const button = document.createElement("button");
  const status = document.createElement("span");
  button.className = "jupyter-button";
  button.textContent = model.get("description");
  status.role = "status";
  status.style.margin = "0 8px";
  status.style.color = "var(--jp-widgets-color)";
  const limitText = `up to ${(model.get("max_bytes") / 1e6).toLocaleString("en")} MB`;
  status.textContent = limitText;
  el.append(input, button, status);

  let file, uploadId;
  button.onclick = () => input.click();
  input.onchange = () => {
    if (!input.files.length) return;
    [file, uploadId] = [input.files[0], `${Date.now()}-${Math.random()}`];
    input.value = ""; // choosing the same file again must raise another change event
    status.textContent = `${file.name}: waiting for the kernel`;
    model.send({ type: "start", upload_id: uploadId, name: file.name, size: file.size });
  };

  async function handleMessage({ type, upload_id, start, stop }) {
    if (upload_id !== uploadId) return;
    if (type === "done") {
      status.textContent = limitText;
      return;
    }
    status.textContent = `${file.name}: ${Math.floor((100 * stop) / file.size)}% uploaded`;
    try {
      const buffer = await file.slice(start, stop).arrayBuffer();
      model.send({ type: "chunk", upload_id }, undefined, [buffer]);
    } catch (error) {
      model.send({ type: "error", upload_id, reason: error.name });
    }
  }
  model.on("msg:custom", handleMessage);
  return () => model.off("msg:custom", handleMessage);
}

export default { render };
