"""The base of every widget: a row of controls above tiles that are redrawn when one changes."""

from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import ipywidgets

from leafkit.data.images import encode_jpeg, resize_to_fit
from leafkit.errors import InputError
from leafkit.show.tiles import Tile, encode_data_uri


class TileView(ipywidgets.VBox):
    """A widget that displays a row of controls, and either tiles or an error message.

    Parameters
    ----------
    side : int
        The longer side of each displayed image, in pixels.

    Attributes
    ----------
    row : ipywidgets.HBox
        The container of the controls.
    message, view : ipywidgets.HTML
        The latest error message, and the tiles.
    """

    def __init__(self, *, side: int) -> None:
        self.side, self.message, self.view = side, ipywidgets.HTML(), ipywidgets.HTML()
        self.row = ipywidgets.HBox(layout={"flex_flow": "row wrap"})
        super().__init__([self.row, self.message, self.view])

    def run_callback(self, callback: Callable[[], object]) -> None:
        """Call `callback` and display its exception, which Jupyter would only log.

        Parameters
        ----------
        callback : callable
            Takes no arguments. Any exception other than InputError is also re-raised.
        """
        try:
            self.message.value = ""
            callback()
        except Exception as error:
            text = str(error) if isinstance(error, InputError) else repr(error)
            self.message.value = f'<p role="alert" style="color:#b00020">{escape(text)}</p>'
            self.clear_tiles()
            if not isinstance(error, InputError):
                raise

    def clear_tiles(self) -> None:
        """Remove the displayed tiles."""
        self.view.value = ""

    def show_tiles(self, tiles: Sequence[Tile], heading: str = "") -> None:
        """Replace the displayed tiles.

        Parameters
        ----------
        tiles : sequence of Tile
        heading : str
            Plain text above the tiles.
        """
        figures = "".join(
            f'<figure style="margin:0;width:{self.side}px;text-align:center">'
            f'<img alt="" src="{encode_data_uri(encode_jpeg(resize_to_fit(image, self.side)))}">'
            '<figcaption style="line-height:1.3;white-space:pre-line;overflow-wrap:anywhere">'
            f"{escape(caption)}</figcaption></figure>"
            for image, caption in tiles
        )
        content = figures or "Nothing to show."
        title = f"<b>{escape(heading)}</b>" if heading else ""
        self.view.value = (
            f'{title}<div style="display:flex;flex-wrap:wrap;gap:12px">{content}</div>'
        )


class TileBrowser(TileView):
    """A widget that displays the tiles for the current values of its controls.

    Parameters
    ----------
    draw : callable
        Takes each control's value as a keyword argument, and returns a sequence of `Tile`.
    side : int
        The longer side of each displayed image, in pixels.
    **controls : ipywidgets.ValueWidget
        The controls, by the name of their parameter in `draw`.
    """

    def __init__(
        self, draw: Callable[..., Sequence[Tile]], *, side: int = 240, **controls: Any
    ) -> None:
        super().__init__(side=side)
        self.draw, self.controls = draw, controls
        self.row.children = tuple(controls.values())
        for name, control in controls.items():
            control.description = control.description or name.capitalize()
            control.observe(self.refresh_view, "value")
        self.refresh_view()

    def refresh_view(self, *_: object) -> None:
        """Redraw the tiles. Arguments are ignored, so that this can be an observer."""
        values = {name: control.value for name, control in self.controls.items()}
        self.run_callback(lambda: self.show_tiles(self.draw(**values)))
