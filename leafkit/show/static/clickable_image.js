// Front end of ClickableImage: sends each click as fractions of the image's width and height.
function render({ model, el }) {
  const image = Object.assign(document.createElement("img"), {
    alt: "The image under review",
    draggable: false,
  });
  image.style.cssText = "cursor: crosshair; max-width: 100%";
  image.onclick = (event) => {
    const { left, top, width, height } = image.getBoundingClientRect();
    const clamp = (value) => Math.min(1, Math.max(0, value));
    const [x, y] = [(event.clientX - left) / width, (event.clientY - top) / height].map(clamp);
    model.send({ x, y });
  };
  function updateImage() {
    image.src = model.get("uri");
    image.style.display = model.get("uri") ? "block" : "none";
  }
  updateImage();
  el.append(image);
  model.on("change:uri", updateImage);
  return () => model.off("change:uri", updateImage);
}

export default { render };
