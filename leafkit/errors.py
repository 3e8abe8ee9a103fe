"""Errors that a user can act on. The command line prints them without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

lazy import cv2


class InputError(ValueError):
    """A file, table or option cannot be used; the message names the cause."""


class ImageError(InputError):
    """One image cannot be used. A batch reports it, excludes it and continues."""


class UnsupportedError(InputError):
    """The collection or installation lacks what an experiment needs; the message says what."""


@contextmanager
def convert_image_errors(image_name: str) -> Iterator[None]:
    """Raise a MemoryError or cv2.error of the block as an ImageError that names `image_name`."""
    try:
        yield
    except (MemoryError, cv2.error) as error:
        if isinstance(error, MemoryError) or error.code == cv2.Error.StsNoMem:
            raise ImageError(f"{image_name}: out of memory; save a smaller copy") from None
        raise ImageError(f"{image_name}: OpenCV cannot process it ({error.err})") from error
