"""Whether a model sees images, and what a request needs to know of that before the model is loaded."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from maskloop.images.layouts import Layout, Processor, Size, SquareTiles, WholePicture
from maskloop.images.tiles import ImageBytes

FAMILIES: dict[str, type[Processor]] = {
    "idefics3": SquareTiles,
    "smolvlm": SquareTiles,
    "qwen2_5_vl": WholePicture,
    "qwen3_vl": WholePicture,
    "qwen3_vl_moe": WholePicture,
}
"""By the `model_type` of config.json."""

_NAMES = "SmolVLM, Idefics3, Qwen2.5-VL or Qwen3-VL"
_PACKAGES = ("mlx_vlm", "PIL", "pillow_heif")
_DECODING_COPIES = 3
"""Of a picture's pixels, at 4 bytes each, that are alive at once while it is decoded and set upright."""
_PHOTO = (4032, 3024)
"""What most phones take."""


class Blind(NamedTuple):
    """The model takes no images."""

    reason: str = f"this model can't see images; use one of {_NAMES}"


class TowerCost(NamedTuple):
    """The bytes that encoding a tile takes: for each of its tokens, and for a piece of the work however large it is."""

    token_bytes: int = 0
    piece_bytes: int = 0

    def bytes_for(self, layout: Layout) -> int:
        return self.piece_bytes + self.token_bytes * layout.tile_tokens


@dataclass(frozen=True)
class Vision:
    processor: Processor
    cost: TowerCost
    usual_pixels: int
    """What a picture is scaled to at most, on this device, unless its request asks for another detail."""

    def bytes_for(self, size: Size, layout: Layout) -> ImageBytes:
        decoding = 4 * (_DECODING_COPIES * math.prod(size) + 2 * max(map(math.prod, layout.resizes)))
        return ImageBytes(3 * layout.count * math.prod(layout.tile), max(decoding, self.cost.bytes_for(layout)))

    @property
    def photo_bytes(self) -> int:
        return sum(self.bytes_for(_PHOTO, self.processor.layout(_PHOTO, self.usual_pixels)))


class ImageWriter(Protocol):
    """Writes one prompt's images, each of which has a mark in the text of its message."""

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image part."""

    def as_parts(self, text: str) -> str | list[dict[str, str]]:
        """A message's content, with an image part for each mark, if it has any."""

    def written(self, text: str) -> str:
        """What the template made, with each image's tokens in their place. Raises `ArgumentError`."""


def family_of(folder: Path) -> str | None:
    """The model's family, if it is one whose images can be read."""
    kind = str(settings_in(folder, "config.json").get("model_type"))
    return kind if kind in FAMILIES else None


def why_blind(folder: Path) -> Blind | None:
    """None if the model's tower is to be loaded."""
    config = settings_in(folder, "config.json")
    if family_of(folder) is None:
        kind, sees = config.get("model_type"), any("vision" in key or "image" in key for key in config)
        return Blind(f"images are not supported for the family {kind!r:.40}; use one of {_NAMES}") if sees else Blind()
    if not all(map(find_spec, _PACKAGES)):
        return Blind("images need the extra `vision`; run pip install 'maskloop[vision]', and load the model again")
    return None if processor_settings(folder) else Blind("this copy of the model has no preprocessor_config.json")


def processor_settings(folder: Path) -> dict[str, Any]:
    """transformers has kept them in a file of their own, and since version 5 in a part of another."""
    newer = settings_in(folder, "processor_config.json").get("image_processor")
    return newer if isinstance(newer, dict) else settings_in(folder, "preprocessor_config.json")


def settings_in(folder: Path, name: str) -> dict[str, Any]:
    """Empty if the file is missing or broken."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads((folder / name).read_bytes()))
    return {}
