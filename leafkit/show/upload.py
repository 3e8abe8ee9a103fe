"""Uploading a file of any size from the browser, and a widget that identifies the upload."""

import io
from collections.abc import Callable, Iterable
from html import escape
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import traitlets

from leafkit.errors import InputError
from leafkit.show.widgets import TileView
lazy from leafkit.models.identifier import Identifier
lazy from leafkit.show.identification import render_prediction

MAX_UPLOAD_BYTES = 1000 * 10**6
CHUNK_BYTES = 2**19  # Jupyter drops the connection at a message of over 10 MiB


class ChunkedUpload(anywidget.AnyWidget):
    """A button that uploads one file in chunks, which stay below Jupyter's message size limit.

    A new upload cancels one that is in progress.

    Parameters
    ----------
    view : TileView
        Displays errors. Its tiles are cleared when an upload starts.
    on_upload : callable
        Takes the complete file, an `io.BytesIO` with a `name`.
    description : str
        The button's text.
    """

    _esm = (Path(__file__).parent / "static" / "upload.js").read_text("utf-8")
    description = traitlets.Unicode().tag(sync=True)
    max_bytes = traitlets.Int(MAX_UPLOAD_BYTES).tag(sync=True)

    def __init__(
        self, view: TileView, on_upload: Callable[[io.BytesIO], object], description: str
    ) -> None:
        super().__init__(description=description)
        self._view, self._on_upload = view, on_upload
        self._upload_id, self._file, self._size = None, io.BytesIO(), 0
        self.on_msg(self._handle_message)

    def _handle_message(self, _: object, message: dict[str, Any], buffers: list[bytes]) -> None:
        if message["type"] == "start":
            self._upload_id, self._size = message["upload_id"], message["size"]
            self._file = io.BytesIO()
            self._file.name = message["name"]
            self._view.clear_tiles()
        if message["upload_id"] == self._upload_id:
            self._view.run_callback(lambda: self._advance_upload(message, buffers))

    def _advance_upload(self, message: dict[str, Any], buffers: list[bytes]) -> None:
        """Store a chunk, then request the next one or finish the upload."""
        file = self._file
        reply: dict[str, Any] = {"type": "done", "upload_id": self._upload_id}
        try:
            if self._size > self.max_bytes:
                limit = f"{self.max_bytes / 10**6:,.0f} MB"
                raise InputError(f"{file.name}: larger than the upload limit of {limit}")
            if message["type"] == "error":
                raise InputError(f"{file.name}: the browser cannot read it ({message['reason']})")
            file.writelines(buffers)
            if (start := file.tell()) < self._size:
                stop = min(start + CHUNK_BYTES, self._size)
                reply |= {"type": "request", "start": start, "stop": stop}
            else:
                self._on_upload(file)
        finally:
            if reply["type"] == "done":
                self._upload_id, self._file = None, io.BytesIO()
            self.send(reply)


class IdentificationWidget(TileView):
    """The widget that `make_identification_widget` returns.

    Attributes
    ----------
    upload : ChunkedUpload
    """

    def __init__(self, identifier: Identifier, candidates: Iterable[str] | None) -> None:
        super().__init__(side=180)
        if candidates is not None:
            candidates = [candidates] if isinstance(candidates, str) else list(candidates)
            text = escape(", ".join(candidates))
            self.row.children = (ipywidgets.HTML(f"Candidates: {text}"),)
        self._identifier, self._candidates = identifier, candidates
        self.upload = ChunkedUpload(self, self._identify_file, "Upload an image")
        self.row.children = (self.upload, *self.row.children)

    def _identify_file(self, file: io.BytesIO) -> None:
        predictions = self._identifier.identify(file, candidates=self._candidates)
        tiles = [*render_prediction(prediction) for prediction in predictions]
        self.show_tiles(tiles, heading=file.name)


def make_identification_widget(
    identifier: Identifier, candidates: Iterable[str] | None = None
) -> IdentificationWidget:
    """Make a button that uploads an image of up to 1,000 MB and identifies it.

    Parameters
    ----------
    identifier : Identifier
    candidates : iterable of str, optional
        The only taxa to suggest, as in `Identifier.identify`.

    Returns
    -------
    IdentificationWidget
    """
    return IdentificationWidget(identifier, candidates)
