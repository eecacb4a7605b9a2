"""Loads the tower of a model that sees images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from maskloop import limits
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.model import files, text_half
from maskloop.engine.vision import towers
from maskloop.engine.vision.encoder import Encoder, cost_of
from maskloop.engine.vision.inputs import Sight, rotary_axes
from maskloop.images import vision
from maskloop.images.vision import Blind, Vision
from maskloop.log import logger
from maskloop.sizing import device
from maskloop.sizing.model.config import Config
from maskloop.sizing.model.weights import parameters
from maskloop.types import BackendName


@dataclass(frozen=True)
class FoundTower:
    """Its weights are yet to be read."""

    vision: Vision
    tower: towers.Tower
    folder: Path
    family: str
    group_patches: int
    kept_bytes: int

    def load(self, kernel: Kernel | None) -> Sight:
        if not kernel and device.on_linux_cpu():
            self.tower.set_dtype(mx.float32)
        settings, config = vision.processor_settings(self.folder), Config.read(self.folder, strict=False)
        encoder = Encoder(self.tower, settings, kernel, self.group_patches, self.kept_bytes)
        counts, share = parameters(config), config.number("num_experts_per_tok") / (config.number("experts") or 1)
        multiplications = counts.get("layers", 0) + int(counts.get("experts", 0) * share)
        head_size = config.number("head_size") or config.number("width") // config.number("heads")
        rope: Any = text_half.settings(vision.settings_in(self.folder, "config.json")).get("rope_scaling") or {}
        return Sight(encoder, multiplications, rotary_axes(self.family, rope, head_size // 2))


def find_tower(folder: Path, backend: BackendName) -> FoundTower | Blind:
    """A model whose tower is missing or broken still answers text. mlx-lm's converter leaves the tower out."""
    if (blind := vision.why_blind(folder)) or not (family := vision.family_of(folder)):
        return blind or Blind()
    try:
        tower = towers.build(folder, family)
        processor = vision.FAMILIES[family].read(vision.processor_settings(folder), tower.patch, tower.merge)
    except Exception as error:
        logger().warning("the model's vision tower can't be loaded, so it takes no images", reason=files.reason(error))
        return Blind(f"this model's vision tower can't be loaded: {files.reason(error)}")
    on_gpu, width = device.uses_gpu(backend), Config.read(folder, strict=False).number("width")
    group = limits.TOWER_PATCHES_GPU if on_gpu else limits.TOWER_PATCHES_CPU
    cost = cost_of(tower, width, group, on_kernel=backend == "cpu")
    seen = Vision(processor, cost, limits.IMAGE_PIXELS_GPU if on_gpu else limits.IMAGE_PIXELS_CPU)
    kept = min(limits.KEPT_FEATURE_TOKENS * 4 * width * tower.depth, limits.KEPT_FEATURE_BYTES)
    return FoundTower(seen, tower, folder, family, group, kept)
