"""Every widget in real JupyterLab: the time from an action to its new image, and screenshots.

python benchmarks/widgets.py OUTPUT_DIRECTORY    (needs Playwright, and Chromium on the path)
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
import numpy as np
from playwright.sync_api import sync_playwright

from leafkit.data.synthetic.slides import write_practice_collection

SETUP = """
import leafkit
from leafkit.features.differences import DifferenceModel, sample_toy_points
from leafkit.show.accuracy import browse_confusion
from leafkit.show.differences import browse_em, render_em_step
from leafkit.show.heatmaps import browse_heatmaps
from leafkit.show.upload import make_identification_widget
from leafkit.show.preprocessing import ReviewWidget
from leafkit.show.sparse_coding import browse_codebook, browse_patches
from leafkit.study.attribution import Explainer
from leafkit.study.codebook import CodebookUsage
X, y, _ = sample_toy_points()
em_tiles = [render_em_step(X, y, step) for step in DifferenceModel(tol=1e-4).iterate_fit(X, y)]
result = leafkit.evaluate("synthetic", min_images=25, repeats=1, resolution=512, n_atoms=256,
                          n_batches=100)
model = leafkit.train("leaves", method="traits", resolution=512)
"""
WIDGETS = {
    "patches": "browse_patches(result.images.load_leaf(0), result.fits[0].encoder)",
    "codebook": "browse_codebook(CodebookUsage(result))",
    "maps": "browse_heatmaps(Explainer(result))",
    "confusion": "browse_confusion(result)",
    "em": "browse_em(em_tiles)",
    "review": "ReviewWidget(leafkit.load_catalog('leaves'))",
    "upload": "make_identification_widget(model)",
}
HAS_CHANGED = """([widget, old]) => {
    const html = [...widget.querySelectorAll("figure")].map((figure) => figure.innerHTML).join("");
    return html && html !== old;
}"""


def prepare_action(page, name, widget, step, photographs):
    if name == "upload":
        with page.expect_file_chooser() as chooser:
            widget.locator("button").click()
        return lambda: chooser.value.set_files(photographs[step])
    if name in ("maps", "review"):
        return lambda: widget.locator("select").first.select_option(index=step + 1)
    if name == "confusion":
        widget.locator("select").first.select_option(index=step + 3)
        page.wait_for_timeout(500)
        return lambda: widget.locator("select").last.select_option(index=step + 3)
    return lambda: widget.locator(".noUi-handle").first.press("ArrowRight")


def measure_widgets(page, photographs):
    page.get_by_text("| Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_text("Run All Cells", exact=True).click()
    widgets = page.locator(".jp-OutputArea-output > .widget-vbox")
    widgets.nth(len(WIDGETS) - 1).wait_for(timeout=300_000)
    for index, name in enumerate(WIDGETS):
        widget, durations = widgets.nth(index), []
        view = widget.element_handle()
        for step in range(3):
            action = prepare_action(page, name, widget, step, photographs)
            before = widget.locator("figure").evaluate_all(
                "all => all.map(f => f.innerHTML).join('')"
            )
            start = time.perf_counter()
            action()
            page.wait_for_function(HAS_CHANGED, arg=[view, before])
            durations.append(time.perf_counter() - start)
            page.wait_for_timeout(500)
        assert widget.locator("img").count() and not widget.get_by_role("alert").count()
        widget.screenshot(path=Path(sys.argv[1], f"widget_{name}.png"))
        print(f"{name}: {1000 * np.median(durations):.0f} ms", flush=True)


with tempfile.TemporaryDirectory() as directory:
    photographs = sorted(write_practice_collection(Path(directory))[0].rglob("*.jpg"))
    notebook = nbformat.v4.new_notebook(
        metadata={"kernelspec": {"name": "python3", "display_name": ""}}
    )
    notebook.cells = [nbformat.v4.new_code_cell(code) for code in (SETUP, *WIDGETS.values())]
    nbformat.write(notebook, Path(directory, "widgets.ipynb"))
    token = secrets.token_hex()
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += ["--port=8917", "--port-retries=0", "--LabApp.news_url=None"]
    command += ["--LabApp.extension_manager=readonly"]
    environment = {"JUPYTER_TOKEN": token, "JUPYTERLAB_WORKSPACES_DIR": directory}
    with subprocess.Popen(
        command, cwd=directory, env=os.environ | environment, stderr=subprocess.PIPE
    ) as lab:
        try:
            assert any(b"is running at" in line for line in lab.stderr), "JupyterLab did not start"
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page(viewport={"width": 1500, "height": 4000})
                page.goto(f"http://127.0.0.1:8917/lab/tree/widgets.ipynb?token={token}")
                measure_widgets(page, photographs)
        finally:
            lab.terminate()
