"""Image input: every source is decoded to an upright image in 8-bit grey or RGB.

A synthetic path is a virtual file. Its bytes are the path (`_open_binary`), and it opens as a
Pillow image that is drawn on first use (`_open_source`), so every function here accepts one.
"""

import hashlib
import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageSequence

from leafkit.data import decoding
from leafkit.data.synthetic.drawing import SyntheticImage
from leafkit.data.synthetic.taxa import is_synthetic
from leafkit.errors import ImageError, convert_image_errors

type ImageSource = str | os.PathLike[str] | BinaryIO | np.ndarray | Image.Image

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif"),
    *(".heic", ".heif", ".hif", ".avif", ".jp2", ".j2k", ".jpf", ".jpx"),
)
RAW_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".iiq", ".kdc"),
    *(".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl"),
    *(".sr2", ".srf", ".srw", ".x3f"),
)
UNREADABLE_SUFFIXES = (*RAW_SUFFIXES, ".jxl", ".psd", ".psb", ".xcf", ".exr", ".czi", ".nd2")

INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # every other EXIF orientation is its own inverse

#: For each EXIF orientation except 1, the operation that makes the stored pixels upright.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_JPEG_FORMATS = ("JPEG", "MPO")
_JPEG_QUALITY = 88
_CANON_RAW_SIGNATURE = b"II*\0\x10\0\0\0CR"


def read_image(path: ImageSource) -> np.ndarray:
    """Read an image in grey, upright and at full size, without segmentation or normalisation.

    Transparent pixels become white. The largest page of a multi-page TIFF is read.

    Parameters
    ----------
    path : path, binary file, ndarray or PIL.Image.Image

    Returns
    -------
    float32 ndarray of shape (height, width), in [0, 1]

    Examples
    --------
    >>> read_image(np.array([[0, 255]], np.uint8)).tolist()
    [[0.0, 1.0]]
    """
    with convert_image_errors(get_source_name(path)):
        return np.asarray(decode_image(path).convert("L")) / np.float32(255)


def read_image_size(source: ImageSource) -> tuple[int, int]:
    """Return the (width, height) of the upright image `source`, without decoding its pixels.

    Parameters
    ----------
    source : path, binary file, ndarray or PIL.Image.Image

    Returns
    -------
    (int, int)
    """
    with _open_source(source) as (image, _):
        # Pillow reports a TIFF's upright size, and decodes a PNG if asked for absent EXIF data.
        has_exif = image.format != "TIFF" and "exif" in image.info
        is_swapped = has_exif and _get_orientation(image) in _AXIS_SWAPPING_ORIENTATIONS
        return (image.height, image.width) if is_swapped else image.size


def compute_fingerprint(source: ImageSource) -> str:
    """Return the SHA-256 of the bytes of `source`, which identifies it after a rename or move.

    Parameters
    ----------
    source : path, binary file, ndarray or PIL.Image.Image

    Returns
    -------
    str
    """
    if isinstance(source, Image.Image):
        source = np.asarray(decode_image(source))
    if isinstance(source, np.ndarray):
        header = f"{source.shape}{source.dtype}".encode()
        return hashlib.sha256(header + source.tobytes()).hexdigest()
    with _open_binary(source) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def read_png_chunk(source: ImageSource, name: bytes) -> bytes | None:
    """Return the private chunk `name` of a PNG file, or None if `source` has none.

    Parameters
    ----------
    source : path, binary file, ndarray or PIL.Image.Image
    name : bytes
        The four letters of a chunk that precedes the pixel data.

    Returns
    -------
    bytes or None
    """
    with _open_source(source) as (image, file):
        chunks = getattr(image, "private_chunks", ()) if file else ()
        return next((chunk[1] for chunk in chunks if chunk[0] == name), None)


def hash_pixels(source: ImageSource) -> tuple[str, int]:
    """Hash the stored pixels of an image. A JPEG is hashed without being decoded.

    Parameters
    ----------
    source : path, binary file, ndarray or PIL.Image.Image

    Returns
    -------
    digest : str
        A SHA-256 that no metadata edit changes.
    orientation : int
        The EXIF orientation, from 1 to 8.
    """
    with _open_source(source) as (image, file):
        orientation = _get_orientation(image)
        if file and image.format in _JPEG_FORMATS:
            return decoding.hash_scan_data(file), orientation
        inverse = INVERSE_ORIENTATIONS.get(orientation, orientation)
        stored = apply_orientation(decode_image(source), inverse)
        return hashlib.sha256(stored.tobytes()).hexdigest(), orientation


def decode_image(source: ImageSource, min_side: float | None = None) -> Image.Image:
    """Decode an image and apply its EXIF orientation.

    Parameters
    ----------
    source : path, binary file, ndarray or PIL.Image.Image
    min_side : float, optional
        Decode a JPEG at 1/2, 1/4 or 1/8 of its size if its longer side keeps this many pixels.

    Returns
    -------
    PIL.Image.Image in mode L or RGB
    """
    with _open_source(source) as (image, file):
        if file and image.format in _JPEG_FORMATS:
            if min_side is not None:
                scale = min_side / max(image.size)
                image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
            image = decoding.decode_jpeg(image, file)
        image.load()
        orientation = _get_orientation(image)  # 1 for a TIFF, which `load` has made upright
        bit_count, white_level = decoding.read_bit_depth(image, file)
        if file and bit_count == 16 and decoding.needs_low_bytes(image, white_level):
            image = decoding.decode_with_opencv(file, image.tell(), white_level) or image
        image = apply_orientation(_convert_to_grey_or_rgb(image, white_level), orientation)
        image = decoding.export_image(image)
        return image.copy() if isinstance(source, Image.Image) else image


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Transpose `image` as the EXIF `orientation` (1 to 8) specifies.

    Parameters
    ----------
    image : PIL.Image.Image
    orientation : int

    Returns
    -------
    PIL.Image.Image
    """
    return image if orientation == 1 else image.transpose(_TRANSPOSITIONS[orientation])


def get_source_name(source: ImageSource, default: str = "the image") -> str:
    """Return the path or name of `source` for messages, or `default` if it has neither.

    Parameters
    ----------
    source : path, binary file, ndarray or PIL.Image.Image
    default : str

    Returns
    -------
    str
    """
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return str(getattr(source, "name", None) or getattr(source, "filename", None) or default)


def resize_to_fit(image: np.ndarray, side: int) -> np.ndarray:
    """Resize `image`, (height, width[, channels]), so that its longer side is `side`.

    Parameters
    ----------
    image : ndarray
    side : int

    Returns
    -------
    ndarray
    """
    scale = side / max(image.shape[:2])
    size = [max(1, round(scale * length)) for length in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def encode_jpeg(image: np.ndarray) -> bytes:
    """Encode a uint8 `image`, (height, width) or (height, width, 3), as a JPEG for display.

    Parameters
    ----------
    image : ndarray

    Returns
    -------
    bytes
    """
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    return file.getvalue()


@contextmanager
def _open_binary(source: str | os.PathLike[str] | BinaryIO) -> Iterator[BinaryIO]:
    """Yield `source` as a binary file at offset 0. An OSError is raised as an ImageError."""
    name = get_source_name(source)
    try:
        if is_synthetic(source):
            yield io.BytesIO(name.encode())
        elif isinstance(source, str | os.PathLike):
            with Path(source).open("rb") as file:
                yield file
        elif hasattr(source, "read") and not isinstance(source, io.TextIOBase):
            source.seek(0)
            yield source
        else:
            expected = "a path, binary file, array or Pillow image"
            raise ImageError(f"{name}: expected {expected}, got {type(source).__name__}")
    except FileNotFoundError:
        raise ImageError(f"{name}: the file is missing") from None
    except OSError as error:
        raise ImageError(f"{name}: cannot be read ({error.strerror})") from error


@contextmanager
def _open_source(source: ImageSource) -> Iterator[tuple[Image.Image, BinaryIO | None]]:
    """Yield the undecoded image and its file, if any. Every error is raised as an ImageError."""
    name = get_source_name(source)
    if isinstance(source, Image.Image | np.ndarray):
        with _convert_decoder_errors(name):
            yield _convert_array(source) if isinstance(source, np.ndarray) else source, None
    else:
        with _open_binary(source) as file, _convert_decoder_errors(name):
            yield SyntheticImage(name) if is_synthetic(source) else _read_header(file, name), file


@contextmanager
def _convert_decoder_errors(name: str) -> Iterator[None]:
    try:
        with convert_image_errors(name):
            yield
    except decoding.PIXEL_LIMIT_ERRORS:
        limit = f"more than {decoding.MAX_PIXELS // 10**6} megapixels"
        raise ImageError(f"{name}: too large ({limit}); save a smaller copy") from None
    except ImageError:
        raise
    except Exception as error:  # decoders report corrupt data with exceptions of many types
        raise ImageError(f"{name}: truncated or damaged ({str(error).strip()})") from error


def _read_header(file: BinaryIO, name: str) -> Image.Image:
    """Open the largest page of `file`, rejecting unsupported formats and excessive sizes."""
    suffix, advice = Path(name).suffix.lower(), "are not supported; export it as TIFF or JPEG"
    is_raw = suffix in RAW_SUFFIXES or file.read(len(_CANON_RAW_SIGNATURE)) == _CANON_RAW_SIGNATURE
    image = None if is_raw else decoding.open_image(file)
    if is_raw or _is_raw_container(image):
        raise ImageError(f"{name}: camera RAW files {advice}")
    if image is None and suffix in UNREADABLE_SUFFIXES:
        raise ImageError(f"{name}: {suffix} files {advice}")
    if image is None:
        formats = "JPEG, PNG, TIFF, HEIC, AVIF, JPEG 2000, WebP, GIF or BMP"
        raise ImageError(f"{name}: damaged, or not a {formats} image")
    if image.format == "TIFF":
        areas = [page.width * page.height for page in ImageSequence.Iterator(image)]
        image.seek(areas.index(max(areas)))
    if image.width * image.height > decoding.MAX_PIXELS:
        raise decoding.PIXEL_LIMIT_ERRORS[0]  # converted to an ImageError
    return image


def _is_raw_container(image: Image.Image | None) -> bool:
    """Test whether a TIFF is a DNG, or holds only a preview, with the sensor data in a sub-IFD."""
    tags = getattr(image, "tag_v2", {})
    is_preview = tags.get(ExifTags.Base.NewSubfileType, 0) & 1
    return ExifTags.Base.DNGVersion in tags or bool(is_preview and ExifTags.Base.SubIFDs in tags)


def _get_orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in _TRANSPOSITIONS else 1


def _convert_to_grey_or_rgb(image: Image.Image, white_level: int | None) -> Image.Image:
    """Convert any mode to L or RGB, compositing transparency on white."""
    if image.mode[0] in "IF":  # integer or floating-point samples of more than 8 bits
        levels = decoding.scale_to_uint8(np.asarray(image), white_level)
        tags = getattr(image, "tag_v2", {})  # Pillow applies WhiteIsZero only up to 8 bits
        is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
        return Image.fromarray(255 - levels if is_inverted else levels)
    if image.has_transparency_data:
        layer = decoding.export_image(image.convert("RGBA"))
        background = Image.new("RGB", image.size, "white")
        background.paste(layer, mask=layer)
        return background
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        if profile.profile.xcolor_space == "CMYK":
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(profile, srgb, "CMYK", "RGB").apply(image)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _convert_array(pixels: np.ndarray) -> Image.Image:
    channels = pixels.shape[2:]
    has_valid_shape = pixels.ndim > 1 and pixels.size and channels in ((), (1,), (3,), (4,))
    if not has_valid_shape or pixels.dtype.kind not in "buif":
        raise ImageError(
            "an image array must be numeric, of shape (height, width) or (height, width, 3 or 4), "
            f"got {pixels.dtype} of shape {pixels.shape}"
        )
    return Image.fromarray(decoding.scale_to_uint8(pixels[..., 0] if channels == (1,) else pixels))
