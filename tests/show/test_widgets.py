import io

import ipywidgets
import numpy as np
import pytest
from PIL import Image

from leafkit import train
from leafkit.show.tiles import Tile
from leafkit.show.upload import MAX_UPLOAD_BYTES, ChunkedUpload, make_identification_widget
from leafkit.show.widgets import TileBrowser, TileView


def send_message(upload, buffers=(), **content):
    """Deliver a message from the browser to `upload`, and return the reply, if any."""
    replies = []
    upload.send = replies.append
    upload._handle_custom_msg({"upload_id": "1"} | content, list(buffers))
    return replies[0] if replies else None


def upload_bytes(upload, name, content):
    reply = send_message(upload, type="start", name=name, size=len(content))
    while reply["type"] == "request":
        reply = send_message(upload, [content[reply["start"] : reply["stop"]]], type="chunk")


@pytest.fixture(scope="module")
def identifier(tree):
    return train(tree, method="traits", min_images=4, repeats=1, jobs=1)


def test_tile_browser_escapes_captions_and_displays_callback_error():
    def render_tiles(count):
        return [Tile(np.zeros((4, 4), np.uint8), f"<i>{6 // count}")]

    browser = TileBrowser(render_tiles, count=ipywidgets.IntSlider(2))
    assert "&lt;i&gt;3" in browser.view.value
    with pytest.raises(ZeroDivisionError):
        browser.controls["count"].value = 0
    assert "ZeroDivisionError" in browser.message.value and not browser.view.value


@pytest.mark.parametrize("size", [0, 1, 2**19, 2**20 + 1])
def test_upload_reassembles_chunks_and_ignores_cancelled_upload(size):
    files, content = [], np.random.default_rng(0).bytes(size)
    upload = ChunkedUpload(TileView(side=8), files.append, "Upload")
    send_message(upload, type="start", upload_id="0", name="cancelled.png", size=10**6)
    send_message(upload, [b"first chunk"], type="chunk", upload_id="0")
    upload_bytes(upload, "leaf.png", content)
    assert send_message(upload, [b"late chunk"], type="chunk", upload_id="0") is None
    assert [(file.name, file.getvalue()) for file in files] == [("leaf.png", content)]


def test_failed_upload_names_its_file_and_removes_previous_answer(identifier, tree):
    widget = make_identification_widget(identifier)
    content = (tree / "Salicaceae/Salix alba/0.png").read_bytes()
    failures = {
        "a.tif: larger than the upload limit of 1,000 MB": [
            {"type": "start", "name": "a.tif", "size": MAX_UPLOAD_BYTES + 1}
        ],
        "b.tif: the browser cannot read it": [
            {"type": "start", "name": "b.tif", "size": 9},
            {"type": "error", "reason": "NotFoundError"},
        ],
        "c.tif: damaged": [{"type": "start", "name": "c.tif", "size": 0}],
    }
    for expected, messages in failures.items():
        upload_bytes(widget.upload, "<i>.png", content)
        assert "&lt;i&gt;.png" in widget.view.value and not widget.message.value
        for message in messages:
            reply = send_message(widget.upload, **message)
            assert not widget.view.value
        assert reply["type"] == "done" and expected in widget.message.value


def test_identification_widget_suggests_only_candidates(identifier, tree):
    Image.open(tree / "Salicaceae/Salix alba/0.png").save(file := io.BytesIO(), "PNG")
    for candidates, expected in ((None, "Salicaceae"), (iter(["fagaceae"]), "Fagaceae 100%")):
        widget = make_identification_widget(identifier, candidates)
        upload_bytes(widget.upload, "leaf.png", file.getvalue())
        assert f"Red speaks for {expected.split()[0]}" in widget.view.value
        assert expected in widget.view.value
    widget = make_identification_widget(identifier, "Poaceae")
    upload_bytes(widget.upload, "leaf.png", file.getvalue())
    assert "does not know Poaceae" in widget.message.value
