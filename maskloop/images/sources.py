"""An image as a caller gives it: a path, a `data:` URL, a file's bytes, or a Pillow image. No URL is ever fetched."""

import base64
import io
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from maskloop import limits
from maskloop.errors import ArgumentError

if TYPE_CHECKING:
    from PIL.Image import Image

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")


def is_inline(source: object) -> bool:
    return isinstance(source, str) and source[:5].lower() == "data:"


def as_path(source: object) -> Path | None:
    """The file that it names, if it is a path."""
    if isinstance(source, str):
        return None if is_inline(source) or _URL.match(source) else Path(source)
    return Path(source) if isinstance(source, os.PathLike) else None


def name_of(source: object, index: int) -> str:
    """What errors call it."""
    return f"image {index + 1}" + (f" ({str(path)[-100:]!r})" if (path := as_path(source)) else "")


def read(source: object, name: str) -> "bytes | Image":
    """Raises `ArgumentError`."""
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(source, pillow.Image):
        image: Image = source
        return image
    if path := as_path(source):
        data = _from_file(path, name)
    elif isinstance(source, str):
        data = _from_url(source, name)
    elif isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    else:
        raise ArgumentError(f"{name} must be a path, a file's bytes or a PIL image, not {type(source).__name__}")
    if len(data) > limits.IMAGE_BYTES:
        raise ArgumentError(f"{name} is over the limit of {limits.IMAGE_BYTES // limits.MIB} MiB; save it smaller")
    return data


def as_data_url(source: object, name: str) -> str:
    """The form in which an image is sent to a server. Raises `ArgumentError`."""
    if not isinstance(data := read(source, name), bytes):
        from maskloop.images.pictures import Picture

        Picture.open(data, name).pixels().save(file := io.BytesIO(), "PNG", compress_level=1)
        data = file.getvalue()
    return data_url(base64.b64encode(data).decode())


def data_url(encoded: str) -> str:
    """It needs no media type, since an image's format is read from its content."""
    return f"data:;base64,{encoded}"


def _from_file(path: Path, name: str) -> bytes:
    try:
        path = path.expanduser()
        if path.exists() and not path.is_file():  # Reading a pipe or a device could hold up every other request.
            raise ArgumentError(f"{name} is not an ordinary file")
        with path.open("rb") as file:
            return file.read(min(path.stat().st_size, limits.IMAGE_BYTES + 1))
    except ArgumentError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{name} can't be read: {getattr(error, 'strerror', None) or error}") from None


def _from_url(url: str, name: str) -> bytes:
    if not is_inline(url):
        raise ArgumentError(f"{name} is a URL, and none is ever fetched; download it, and give the file or its bytes")
    if not (head := _DATA_URL.match(url)):
        raise ArgumentError(f"{name} must have the form data:image/png;base64,...")
    encoded = url[head.end() :].translate(_URL_SAFE).rstrip("=")
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise ArgumentError(f"{name} is not valid base64") from None
