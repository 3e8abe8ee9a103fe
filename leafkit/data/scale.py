"""The scale that a scanner recorded in an image's metadata."""

import math
import re
from enum import StrEnum

from PIL import ExifTags

from leafkit.data.images import ImageSource, _open_source, get_source_name
from leafkit.errors import ImageError

CM_PER_INCH = 2.54
MIN_DPI, MAX_DPI = 10, 1_000_000
_MIN_METADATA_DPI = 50  # no scanner offers less
_DPI_TOLERANCE = 0.002  # relative; PNG and BMP store whole pixels per metre
_SCREEN_DPIS = {72, 96}
_NOMINAL_DPIS = {120, 144, 180, 192, 220, 240, 300, 350}  # defaults of cameras and editors
_SCANNER_PATTERN = re.compile(
    r"(?i)scan|epson|brother|xerox|kyocera|microtek|mustek|plustek|canon .*series"
    r"|(desk|laser|office)jet|silverfast|naps2"
)
_TAG = ExifTags.Base
_DEVICE_TAGS = (_TAG.Make, _TAG.Model, _TAG.Software)
_EXPOSURE_TAGS = (_TAG.ExposureTime, _TAG.FNumber, _TAG.FocalLength, _TAG.ISOSpeedRatings)
_UNITS_PER_INCH = {2: 1, 3: CM_PER_INCH}  # by ResolutionUnit


class ScaleSource(StrEnum):
    """Where an image's scale comes from. The value is the text of the `scale_source` column."""

    ARGUMENT = "dpi argument"
    CATALOG = "catalogue"
    METADATA = "metadata"
    NONE = "none"


def read_scanner_dpi(source: ImageSource) -> float | None:
    """Read the dots per inch of a scan, without decoding its pixels.

    Parameters
    ----------
    source : path, binary file, ndarray or PIL.Image.Image

    Returns
    -------
    float or None
        None if the value is absent, nominal, from a camera, or contradicted by other metadata.

    Raises
    ------
    ImageError
        If the horizontal and vertical values differ, which distorts every shape.
    """
    with _open_source(source) as (image, _):
        x_dpi, y_dpi = map(float, image.info.get("dpi", (0, 0)))
        exif, size = image.getexif(), image.size
        tags = dict(exif) | exif.get_ifd(ExifTags.IFD.Exif)
        exif_dpi = float(tags.get(_TAG.XResolution, 0))
    if any(tag in tags for tag in _EXPOSURE_TAGS):
        return None
    if not all(_MIN_METADATA_DPI <= round(dpi, 0) <= MAX_DPI for dpi in (x_dpi, y_dpi)):
        return None
    if not math.isclose(x_dpi, y_dpi, rel_tol=_DPI_TOLERANCE):
        raise ImageError(
            f"{get_source_name(source)}: the pixels are not square ({x_dpi:.0f} by {y_dpi:.0f} "
            "dpi); resample the image to one resolution"
        )

    # An editor that resizes a scan often keeps the scanner's EXIF size or resolution.
    exif_dpi *= _UNITS_PER_INCH.get(tags.get(_TAG.ResolutionUnit, 2), 0)
    if tags.get(_TAG.ExifImageWidth, size[0]) not in size or (
        exif_dpi and not math.isclose(exif_dpi, x_dpi, rel_tol=_DPI_TOLERANCE)
    ):
        return None
    is_scanner = _SCANNER_PATTERN.search(" ".join(str(tags.get(tag, "")) for tag in _DEVICE_TAGS))
    if round(x_dpi) in _SCREEN_DPIS or (round(x_dpi) in _NOMINAL_DPIS and not is_scanner):
        return None
    return round(x_dpi, 1)
