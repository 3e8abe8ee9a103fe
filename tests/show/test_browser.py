"""The widgets in JupyterLab with its default limits, and the gallery, driven through Chromium."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import cv2
import nbformat
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from leafkit import get_override, load_catalog, review_labels, save_model, train
from leafkit.show.label_review import write_label_review

TIMEOUT_SECONDS = 300
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]
LAB_OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--port-retries=0",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
CELLS = [
    "import leafkit\n"
    "from leafkit.show import ReviewWidget, make_identification_widget\n"
    "model = leafkit.load_model('model.leafkit')\n"
    "make_identification_widget(model, candidates=['Salicaceae', 'Rosaceae'])",
    "ReviewWidget(leafkit.load_catalog('leaves'), segmenter='classical')",
]
GALLERY = Path(__file__).parents[2] / "figures" / "index.html"


def draw_two_leaves():
    """Return an image of a large and a small leaf, and the mask of the small one."""
    image = np.full((300, 400, 3), 245, np.uint8)
    cv2.ellipse(image, (120, 150), (60, 120), 0, 0, 360, (60, 120, 40), cv2.FILLED)
    mask = cv2.ellipse(np.zeros((300, 400), np.uint8), (300, 150), (70, 30), 0, 0, 360, 1, -1) > 0
    image[mask] = 130, 80, 30
    return image, mask


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def lab_directory(tmp_path_factory, tree):
    directory = tmp_path_factory.mktemp("lab")
    model = train(tree, method="traits", min_images=4, repeats=1, jobs=1)
    save_model(model, directory / "model.leafkit")
    image = draw_two_leaves()[0]
    for family, pixels in (("Fagaceae", image[:, ::-1]), ("Rosaceae", image)):
        (directory / "leaves" / family).mkdir(parents=True)
        Image.fromarray(pixels).save(directory / "leaves" / family / "1.png")
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(code) for code in CELLS],
        metadata={"kernelspec": {"name": "python3", "display_name": "Python 3"}},
    )
    nbformat.write(notebook, directory / "widgets.ipynb")
    return directory


@pytest.fixture(scope="module")
def notebook_url(lab_directory, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    state_directory, token = tmp_path_factory.mktemp("jupyter"), secrets.token_hex()
    variables = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = {name: str(state_directory / name) for name in variables}
    command = [sys.executable, "-m", "jupyterlab", f"--port={port}", *LAB_OPTIONS]
    with (
        (log_path := state_directory / "server.log").open("wb") as log,
        subprocess.Popen(
            command,
            cwd=lab_directory,
            env=os.environ | environment | {"JUPYTER_TOKEN": token},
            stdout=log,
            stderr=log,
        ) as server,
    ):
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not any(state_directory.glob("JUPYTER_RUNTIME_DIR/jpserver-*.json")):
                assert server.poll() is None and time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/lab/tree/widgets.ipynb?token={token}"
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def widgets(browser, notebook_url):
    """Run the notebook, and return a locator of its widgets."""
    page = browser.new_page(viewport={"width": 1400, "height": 1700})
    page.set_default_timeout(1000 * TIMEOUT_SECONDS)
    page.goto(notebook_url)
    page.get_by_text("| Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_text("Run All Cells", exact=True).click()
    outputs = page.locator(".jp-OutputArea-output > .widget-vbox")
    expect(outputs).to_have_count(len(CELLS))
    yield outputs
    page.close()


def upload_file(widget, path):
    with widget.page.expect_file_chooser() as chooser:
        widget.get_by_role("button", name="Upload an image").click()
    chooser.value.set_files(path)


def click_image(widget, x, y):
    """Click at the fractions `x` and `y` of the image under review."""
    image = widget.get_by_alt_text("The image under review")
    box = image.bounding_box()
    image.click(position={"x": x * box["width"], "y": y * box["height"]})


def select_image(widget, name):
    previous_uri = (image := widget.get_by_alt_text("The image under review")).get_attribute("src")
    if not widget.locator("option:checked").first.get_attribute("value").endswith(name):
        widget.locator("select").first.select_option(name)
        expect(image).not_to_have_attribute("src", previous_uri)
    expect(image).to_be_visible()


def save_changes(widget):
    widget.get_by_role("button", name="Save").click()
    expect(widget).to_contain_text("Saved.")


def test_upload_of_100_megabytes_and_later_uploads_each_get_their_own_answer(
    widgets, tree, tmp_path
):
    widget = widgets.nth(0)
    with Image.open(tree / "Salicaceae/Salix alba/0.png") as image:
        image.convert("RGB").resize((5040, 6720)).save(scan_path := tmp_path / "scan.tif")
    assert scan_path.stat().st_size > 100 * 10**6
    upload_file(widget, scan_path)
    expect(widget.locator("b")).to_have_text("scan.tif")
    expect(widget).to_contain_text("Red speaks for Salicaceae")
    expect(widget.locator("figcaption").first).not_to_contain_text("Fagaceae")
    scan_path.unlink()

    upload_file(widget, tree / "Rosaceae/Rosa alba/1.png")
    expect(widget.locator("b")).to_have_text("1.png")
    expect(widget).to_contain_text("Red speaks for Rosaceae")
    widget.screenshot(path=tmp_path / "upload.png")

    (tmp_path / "notes.jpg").write_text("text")
    upload_file(widget, tmp_path / "notes.jpg")
    expect(widget.get_by_role("alert")).to_contain_text("notes.jpg: damaged")
    expect(widget.locator("img")).to_have_count(0)


def test_excluded_image_stays_listed_and_can_be_restored(widgets, lab_directory):
    widget, path = widgets.nth(1), lab_directory / "leaves/Fagaceae/1.png"
    select_image(widget, "Fagaceae/1.png")
    widget.get_by_label("Exclude").check()
    save_changes(widget)
    assert get_override(path).exclude
    expect(widget.locator("option:checked").first).to_have_text("[excluded] Fagaceae/1.png")
    widget.get_by_label("Exclude").uncheck()
    save_changes(widget)
    expect(widget.locator("option:checked").first).to_have_text("Fagaceae/1.png")
    assert not get_override(path).exclude


def test_clicks_set_mask_and_rotation(widgets, lab_directory, tmp_path):
    widget = widgets.nth(1)
    select_image(widget, "Rosaceae/1.png")
    click_image(widget, 0.75, 0.5)
    expect(widget).to_contain_text("A mask is set")
    widget.get_by_role("button", name="Apex").click()
    click_image(widget, 0.92, 0.5)
    expect(widget.get_by_label("Find the apex automatically")).not_to_be_checked()
    save_changes(widget)
    widget.screenshot(path=tmp_path / "review.png")
    override, expected = get_override(lab_directory / "leaves/Rosaceae/1.png"), draw_two_leaves()[1]
    assert (override.mask & expected).sum() / (override.mask | expected).sum() > 0.95
    assert override.rotation == pytest.approx(90, abs=3)


def test_gallery_links_and_images_exist(browser):
    page = browser.new_page()
    page.goto(GALLERY.as_uri())
    urls = page.locator("a[href], img").evaluate_all("nodes => nodes.map(n => n.href ?? n.src)")
    paths = {Path(url2pathname(url.path)) for url in map(urlsplit, urls) if url.scheme == "file"}
    assert {".ipynb", ".png"} <= {path.suffix for path in paths}
    assert sorted(path for path in paths if not path.is_file()) == []
    page.locator("a:has(img)").first.click()
    page.wait_for_url("**/*.png")
    page.wait_for_function("document.images[0].naturalWidth > 0")
    page.close()


def test_label_review_saves_a_corrected_catalog(browser, tree, tmp_path):
    source = shutil.copytree(tree, tmp_path / "leaves")
    (source / "Rosaceae/Rosa alba/0.png").rename(source / "Salicaceae/Salix alba/=a&b.png")
    (source / "Fagaceae/Quercus alba/0.png").rename(source / "Rosaceae/Rosa nigra/9.png")
    write_label_review(review_labels(source, method="traits", jobs=1), tmp_path)
    assert str(tmp_path) not in (tmp_path / "check_labels.html").read_text("utf-8")
    page = browser.new_page()
    page.goto((tmp_path / "check_labels.html").as_uri())
    entries = page.locator("section")
    entries.filter(has=page.locator("h2", has_text="=a&b")).get_by_label("Accept Rosaceae").check()
    entries.filter(has=page.locator("h2", has_text="9.png")).get_by_label("correct").fill(
        "Ulmaceae"
    )
    with page.expect_download() as download:
        page.get_by_role("button", name="Save").click()
    download.value.save_as(source / "reviewed.csv")
    before, after = (
        load_catalog(each).set_index("path") for each in (source, source / "reviewed.csv")
    )
    changed = after["family"][after["family"] != before["family"].reindex(after.index)]
    assert set(after.index) == set(before.index)
    assert {Path(path).name: name for path, name in changed.items()} == {
        "=a&b.png": "Rosaceae",
        "9.png": "Ulmaceae",
    }
