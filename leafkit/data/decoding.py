"""Format-level decoders for `images`: file headers, complete JPEGs, and high bit depths.

Files are opened by a private, second import of Pillow. Its plugins read the pixel limit from a
global, with no per-call option; the default rejects a herbarium sheet, and raising it would affect
every other user of Pillow in the process. Conversely, a caller's `LOAD_TRUNCATED_IMAGES` and
registered openers have no effect on this import.
"""

import hashlib
import io
import struct
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from typing import BinaryIO

import cv2
import numpy as np
import PIL
import simplejpeg
from PIL import ExifTags, Image
lazy import pillow_heif

MAX_PIXELS = 500_000_000
_PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "JPEG2000", "AVIF")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_SIGNATURE_SIZE, _PNG_BIT_DEPTH_OFFSET, _PNG_CRC_SIZE = 8, 24, 4
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_PADDING = bytes(range(1, 255)) * 4  # without 0xFF, which would start a marker

#: White levels for samples of undeclared depth. From 255 on they are 16 times apart, so exposure
#: can vary by that factor between the images of one device without changing the scale.
_WHITE_LEVELS = (1, *(2**bit_count - 1 for bit_count in range(8, 65, 4)))
_MAX_OUTLIER_FRACTION = 1e-4  # of the samples may exceed the white level: hot pixels
_FLOAT_OVERSHOOT = 1.5  # resampling can raise floating-point samples above the white level
_STRIP_HEIGHT = 256  # rows converted at a time, to bound the memory used for floats

_spec = spec_from_file_location("_leafkit_pillow", PIL.__file__)
assert _spec and _spec.loader
_spec.loader.exec_module(sys.modules.setdefault(_spec.name, module_from_spec(_spec)))
_image_module = import_module(f"{_spec.name}.Image")
vars(_image_module)["MAX_IMAGE_PIXELS"] = MAX_PIXELS
PIXEL_LIMIT_ERRORS = (_image_module.DecompressionBombError, _image_module.DecompressionBombWarning)


def open_image(file: BinaryIO) -> Image.Image | None:
    """Read the header of the image in `file`; return None if its format is not supported.

    Parameters
    ----------
    file : binary file

    Returns
    -------
    PIL.Image.Image or None
    """
    signature = _read_bytes(file, 16)
    if signature[4:8] == b"ftyp" and "image/hei" in pillow_heif.get_file_mimetype(signature):
        file.seek(0)
        with suppress(SyntaxError):  # a Pillow plugin's rejection; AVIF shares some HEIF brands
            return pillow_heif.HeifImageFile(file)
    with suppress(_image_module.UnidentifiedImageError):
        return _image_module.open(file, formats=_PILLOW_FORMATS)
    # Pillow has no mode for a TIFF of floating-point colour or of 64-bit floats.
    return decode_with_opencv(file) if signature.startswith(_TIFF_SIGNATURES) else None


def export_image(image: Image.Image) -> Image.Image:
    """Return `image`, which has no palette, as a `PIL.Image.Image` that shares its pixel buffer.

    Parameters
    ----------
    image : PIL.Image.Image

    Returns
    -------
    PIL.Image.Image
    """
    return Image.Image()._new(image.im)


def decode_jpeg(image: Image.Image, file: BinaryIO) -> Image.Image:
    """Decode a JPEG, detecting incomplete scan data, which Pillow would fill with grey.

    Parameters
    ----------
    image : PIL.Image.Image
        The parsed header of `file`. Its draft size is the size of the result.
    file : binary file

    Returns
    -------
    PIL.Image.Image

    Raises
    ------
    ValueError
        If the scan data ends before the last block.
    """
    data, (width, height) = _read_bytes(file), image.size
    if colour_space := {"L": "GRAY", "RGB": "RGBX"}.get(image.mode):
        with suppress(ValueError):  # any libjpeg warning, or a JPEG variant that simplejpeg lacks
            pixels = simplejpeg.decode_jpeg(data, colour_space, min_width=width, min_height=height)
            if pixels.shape[:2] == (height, width):
                # Pillow stores RGB as RGBX. `frombuffer` would copy it, or change the mode.
                layout = image.mode, pixels.strides[0], 1
                return image._new(Image.core.map_buffer(pixels, image.size, "raw", 0, layout))
    image.load()
    # Many warnings are harmless. A complete scan ignores bytes that follow it; an incomplete one
    # decodes them as pixels.
    padded = data[: _find_scan_data(data).stop].rstrip(b"\xff") + _JPEG_PADDING + _JPEG_END_MARKER
    if _decode_for_comparison(data) != _decode_for_comparison(padded):
        raise ValueError("the JPEG data ends before the last row")
    return image


def hash_scan_data(file: BinaryIO) -> str:
    """Return the SHA-256 of the compressed pixels in the JPEG `file`, without its metadata.

    Parameters
    ----------
    file : binary file

    Returns
    -------
    str
    """
    data = _read_bytes(file)
    return hashlib.sha256(data[_find_scan_data(data)]).hexdigest()


def read_bit_depth(image: Image.Image, file: BinaryIO | None) -> tuple[int, int | None]:
    """Return the bits stored per sample, and the white level if the header declares one.

    Parameters
    ----------
    image : PIL.Image.Image
    file : binary file or None

    Returns
    -------
    bit_count : int
    white_level : int or None
    """
    if image.format == "PNG" and file:
        return _read_png_bit_depth(file)
    if not (tags := getattr(image, "tag_v2", None)):
        return 8, None
    bit_count = int(np.max(tags.get(ExifTags.Base.BitsPerSample, 8)))
    for tag in (ExifTags.Base.MaxSampleValue, ExifTags.Base.SMaxSampleValue):
        # Some writers store the image's own maximum here, which is not the device's white level.
        if (level := np.max(tags.get(tag, 0))) in [2**n - 1 for n in range(8, 33)]:
            return bit_count, int(level)
    return bit_count, 2**bit_count - 1 if 8 < bit_count < 16 else None


def needs_low_bytes(image: Image.Image, white_level: int | None) -> bool:
    """Test whether a 16-bit colour `image`, of which Pillow keeps high bytes, uses fewer bits.

    Parameters
    ----------
    image : PIL.Image.Image
    white_level : int or None

    Returns
    -------
    bool
    """
    if image.mode not in ("RGB", "RGBA"):
        return False
    # In a 12-bit image, every high byte is below 16.
    return bool(white_level) or np.percentile(np.asarray(image.getchannel("G"))[::4], 99) < 16


def decode_with_opencv(
    file: BinaryIO, page: int = 0, white_level: int | None = None
) -> Image.Image | None:
    """Decode one `page` of `file` at full depth, scaled to 8 bits; return None on failure.

    Parameters
    ----------
    file : binary file
    page : int
    white_level : int, optional

    Returns
    -------
    PIL.Image.Image or None
    """
    data = np.frombuffer(_read_bytes(file), np.uint8)
    is_decoded, pages = cv2.imdecodemulti(data, cv2.IMREAD_UNCHANGED, range=(page, page + 1))
    if not is_decoded:
        return None
    pixels = pages[0]
    if pixels.ndim == 3:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]  # from BGR(A) to RGB(A)
    return Image.fromarray(scale_to_uint8(pixels, white_level))


def scale_to_uint8(pixels: np.ndarray, declared_level: int | None = None) -> np.ndarray:
    """Scale samples of any depth to 0..255. NaN becomes 255.

    Parameters
    ----------
    pixels : ndarray of shape (height, width) or (height, width, channels)
    declared_level : int, optional
        The white level; by default, the lowest of `_WHITE_LEVELS` that holds the samples. Samples
        above it are taken to have been scaled to 16 bits, as the PNG standard specifies.

    Returns
    -------
    uint8 ndarray of the same shape
    """
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.shape[2:] == (4,):
        parts = pixels[..., :3], pixels[..., 3]  # alpha can have a different range
        return np.dstack([scale_to_uint8(part, declared_level) for part in parts])
    scale = np.float32(255 / _select_white_level(pixels, declared_level))
    levels = np.empty(pixels.shape, np.uint8)
    for row in range(0, len(pixels), _STRIP_HEIGHT):
        strip = pixels[row : row + _STRIP_HEIGHT].astype(np.float32) * scale
        levels[row : row + _STRIP_HEIGHT] = np.fmin(strip, 255).clip(0).round()
    return levels


def _read_bytes(file: BinaryIO, size: int = -1) -> bytes:
    file.seek(0)
    return file.read(size)


def _find_scan_data(data: bytes) -> slice:
    _image_module.open(file := io.BytesIO(data))  # reads to the first scan, past any thumbnail
    end = data.find(_JPEG_END_MARKER, file.tell())
    return slice(file.tell(), end if end >= 0 else len(data))


def _decode_for_comparison(data: bytes) -> bytes:
    image = _image_module.open(io.BytesIO(data))
    if not image.info.get("progressive"):  # later scans of a progressive file hold only detail
        image.draft(None, (1, 1))
    return image.tobytes()


def _read_png_bit_depth(file: BinaryIO) -> tuple[int, int | None]:
    bit_count = _read_bytes(file, _PNG_BIT_DEPTH_OFFSET + 1)[-1]
    file.seek(_PNG_SIGNATURE_SIZE)
    while bit_count > 8:
        size, chunk_type = struct.unpack(">I4s", file.read(8))
        if chunk_type == b"sBIT":
            return bit_count, 2 ** file.read(1)[0] - 1
        if chunk_type == b"IDAT":
            break
        file.seek(size + _PNG_CRC_SIZE, io.SEEK_CUR)
    return bit_count, None


def _select_white_level(pixels: np.ndarray, declared_level: int | None) -> int:
    candidates = _WHITE_LEVELS
    if declared_level:
        candidates = (declared_level, *(level for level in _WHITE_LEVELS if level >= 2**16 - 1))
    is_float = pixels.dtype.kind == "f"
    samples = pixels[np.isfinite(pixels)] if is_float else pixels
    for level in candidates:
        limit = np.float64(level * (_FLOAT_OVERSHOOT if is_float else 1))
        if np.count_nonzero(samples > limit) <= _MAX_OUTLIER_FRACTION * samples.size:
            break
    return min(level, np.iinfo(pixels.dtype).max) if pixels.dtype.kind in "iu" else level
