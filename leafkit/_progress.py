"""Progress display: one labelled bar that disappears when its stage ends.

A terminal gets it on standard error, and a notebook as a display that is updated in place. A
notebook under `leafkit figures` writes it to a file instead, which the runner shows in its own bar.
"""

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from leafkit._code_version import exclude_from_version

PROGRESS_FILE_VARIABLE = "LEAFKIT_PROGRESS_FILE"
DELAY_SECONDS = 2.0  # a shorter stage shows no bar
_REFRESH_SECONDS = 0.5


class _NotebookBar(tqdm):
    """A tqdm bar that avoids standard error, which Jupyter keeps as a pink box."""

    _handle: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        text = str(self) if msg is None else msg
        if path := os.environ.get(PROGRESS_FILE_VARIABLE):
            with suppress(OSError):
                Path(path).write_text(text and f"{self.desc} {self.n:,}/{self.total:,}", "utf-8")
        elif self._handle:
            self._handle.update({"text/plain": text} if text else {}, raw=True)
        elif text:
            show = sys.modules["IPython.display"].display
            self._handle = show({"text/plain": text}, raw=True, display_id=True)

    def moveto(self, n: int) -> None:
        """Do nothing: there is no cursor to move."""


@exclude_from_version
def track_progress[Item](
    items: Iterable[Item], label: str | None, total: int | None = None
) -> Iterator[Item]:
    """Iterate over `items`, with a progress bar once that has taken `DELAY_SECONDS`.

    Parameters
    ----------
    items : iterable
    label : str or None
        The stage's name. Without one, and in worker threads, no bar is shown.
    total : int, optional
        The number of items, if `items` has no length.
    """
    if not label or threading.current_thread() is not threading.main_thread():
        yield from items
        return
    options = {"leave": False, "delay": DELAY_SECONDS, "mininterval": _REFRESH_SECONDS, "unit": ""}
    if "ipykernel.zmqshell" not in sys.modules:
        yield from tqdm(items, label, total, **options)
        return
    with Path(os.devnull).open("w", encoding="utf-8") as sink:
        yield from _NotebookBar(items, label, total, file=sink, ncols=80, **options)
