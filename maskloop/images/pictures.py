"""A picture as a viewer shows it: upright, in sRGB, and on white. Its header is checked before any pixel is decoded."""

import io
import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from maskloop import limits
from maskloop.errors import ArgumentError

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
"""Pillow reads many more, but some through other programs, as it does EPS."""

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What sets a picture upright, by its Exif orientation. Those from 5 on exchange its width and its height."""

_BOXES = 16
"""A HEIC has a few boxes before its pixels. If it has more, only its decoder finds a cut."""

_decoding = threading.Lock()
"""A caller may give one Pillow image to several models, and only one thread at a time may load it."""

if "HEIF" not in Image.OPEN:
    pillow_heif.register_heif_opener()


@dataclass(frozen=True)
class Picture:
    source: bytes | Image.Image
    name: str
    size: tuple[int, int]
    """Its width and its height, once it is upright."""
    orientation: int

    @classmethod
    def open(cls, source: bytes | Image.Image, name: str) -> Self:
        """Decodes nothing. Raises `ArgumentError`."""
        with _blaming(name):
            image = _opened(source)
            _check_size(*image.size, name)
            if isinstance(source, bytes):
                _check_whole(image, source, name)
            # Pillow turns a TIFF itself. A PNG's own `getexif` would decode it, to look behind its pixels.
            orientation = None if image.format == "TIFF" else _orientation(image)
        orientation = orientation if orientation in _TURNS else 1
        return cls(source, name, image.size if orientation < 5 else (image.height, image.width), orientation)

    def pixels(self) -> Image.Image:
        """In RGB. An animation gives its first frame. Raises `ArgumentError`."""
        with _decoding, _blaming(self.name):
            image = _opened(self.source)
            image.load()
            image = _in_srgb(_on_white(_in_8_bits(image)), image.info.get("icc_profile"))
            return image.transpose(_TURNS[self.orientation]) if self.orientation in _TURNS else image


def _opened(source: bytes | Image.Image) -> Image.Image:
    return Image.open(io.BytesIO(source), formats=_FORMATS) if isinstance(source, bytes) else source


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, MemoryError):
        raise
    except UnidentifiedImageError:
        formats = "JPEG, PNG, WebP, HEIC, AVIF, GIF, BMP or TIFF"
        raise ArgumentError(f"{name} is not an image in {formats}, or it is truncated or damaged") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ArgumentError(f"{name} has over {limits.IMAGE_PIXELS:,} pixels, the limit; scale it down") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise ArgumentError(f"{name} is truncated or damaged, or has been closed: {error!s:.200}") from None


def _check_size(width: int, height: int, name: str) -> None:
    size = f"{name} is {width:,} by {height:,} pixels"
    if width * height > limits.IMAGE_PIXELS:
        raise ArgumentError(f"{size}, and the limit is {limits.IMAGE_PIXELS:,} in all; scale it down")
    if not 0 < max(width, height) <= limits.IMAGE_ASPECT * min(width, height):
        raise ArgumentError(f"{size}, but one side may be at most {limits.IMAGE_ASPECT} times the other; crop it")


def _check_whole(image: Any, data: bytes, name: str) -> None:
    """Pillow would find a cut only by decoding up to it, and not at all if the program has told it to be lenient."""
    if image.format == "PNG":
        _opened(data).verify()
    elif _end_of_pixels(image, data) > len(data):
        raise ArgumentError(f"{name} is truncated: the file ends before its pixels do")
    elif image.format == "TIFF" and image.is_animated:
        raise ArgumentError(f"{name} is a TIFF of several pages; give each page as an image of its own")


def _end_of_pixels(image: Any, data: bytes) -> int:
    """Where the first frame's data ends. It is 0 for the formats whose libraries check that as they open a file."""
    if image.format in ("JPEG", "MPO"):  # Pillow has read up to the coded pixels, which never hold the end's marker.
        return data.find(b"\xff\xd9", image.fp.tell()) + 1 or len(data) + 1
    if image.format == "TIFF":
        tags, names = image.tag_v2, ExifTags.Base
        starts = tags.get(names.StripOffsets) or tags.get(names.TileOffsets, ())
        lengths = tags.get(names.StripByteCounts) or tags.get(names.TileByteCounts, ())
        return max(map(operator.add, starts, lengths), default=0)
    if image.format == "BMP" and (tile := image.tile[0]).codec_name == "raw":
        return int(tile.offset + tile.args[1] * (image.height - 1))  # Some writers leave out the last row's padding.
    end = 0
    if image.format == "GIF":  # Each block starts with its length, and an empty one ends them.
        end = image.tile[0].offset
        while end < len(data) and data[end]:
            end += data[end] + 1
    elif image.format == "HEIF":  # Each box starts with its length and its name, and "mdat" has the pixels.
        for _ in range(_BOXES):
            length, kind = int.from_bytes(data[end : end + 4]), data[end + 4 : end + 8]
            end += int.from_bytes(data[end + 8 : end + 16]) if length == 1 else length
            if kind == b"mdat":
                return end
        return 0
    return end


def _orientation(image: Image.Image) -> int | None:
    with suppress(Exception):  # A viewer shows a picture whose Exif data is damaged, as it is stored.
        return int(Image.Image.getexif(image)[ExifTags.Base.Orientation])
    return None


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys, which leaves most pictures white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    is_16_bit = image.mode.startswith("I;16")
    white = 65_535 if is_16_bit else next((top for top in (1, 255, 65_535) if values.max() <= top), values.max())
    greys = np.multiply(values, 255 / white, dtype=np.float32)
    greys[values == image.info.get("transparency", np.nan)] = 255
    return Image.fromarray(greys.clip(0, 255, out=greys).round(out=greys).astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    is_grey = image.mode in ("1", "L", "LA", "La")
    layer = image if image.mode in ("LA", "RGBA") else image.convert("LA" if is_grey else "RGBA")
    page = Image.new("L" if is_grey else "RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):  # A viewer ignores a profile that it can't apply.
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in (own.profile.profile_description or ""):
                coloured = image.convert("RGB") if image.mode == "P" else image
                return (
                    ImageCms.profileToProfile(coloured, own, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
                )
    return image if image.mode == "RGB" else image.convert("RGB")
