"""Each family's tower, as the parts that encoder.py runs. The layers are mlx-vlm's, under its names for the weights.

A tile is a grid of *patches*, and a square of `merge` by `merge` patches is a *cell*, which becomes one token. Here a
cell's patches always lie together, row by row, so merging them is a reshape.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.nn.layers.linear import Linear
from numpy.typing import NDArray

from maskloop.engine.backends.mlx.internals import Module, loaders
from maskloop.engine.vision import library

Layer = Callable[[mx.array], mx.array]
Indices = NDArray[np.intp]


class Block(NamedTuple):
    attention_norm: Layer
    projections: Sequence[Layer]
    """Of the queries, the keys and the values; or one for all three."""
    out: Layer
    mlp_norm: Layer
    mlp: Layer
    in_windows: bool = False
    """Whether a patch sees only those of its window."""
    tap: Layer | None = None
    """It merges the block's output into features that are added to a layer of the text model."""


class Tower(Module):
    """Its layers may be replaced after it is loaded, so `blocks` looks them up afresh."""

    patch: int
    merge: int
    width: int
    heads: int
    inner: int
    frames: int = 1
    """A tower that also reads video takes a picture as so many equal frames."""
    window: int | None = None
    """The side of a window, in cells."""
    rotates: bool = False
    """Whether attention has a rotary embedding of each patch's row and column."""
    patch_projection: Any

    def blocks(self) -> list[Block]:
        raise NotImplementedError

    @property
    def depth(self) -> int:
        """The sets of features that it gives for each token."""
        return 1 + sum(block.tap is not None for block in self.blocks())

    def embed(self, patches: mx.array, places: Indices, grid: tuple[int, int]) -> mx.array:
        """`[patches, width]`. `places` has each one's row and column in the `grid`."""
        embedded: mx.array = self.patch_projection(patches)
        return embedded

    def merged(self, hidden: mx.array) -> mx.array:
        """From `[patches, width]` to `[cells, the text model's width]`."""
        raise NotImplementedError

    def flatten_convolution(self) -> None:
        """The patches don't overlap, so their convolution is a linear layer, which the CPU kernel can run."""
        holder, name = self._convolution()
        convolution = holder.pop(name)
        weight = convolution.weight.reshape(self.width, -1)
        self.patch_projection = Linear(weight.shape[1], self.width, bias=False)
        self.patch_projection.weight = weight
        if "bias" in convolution:
            self.patch_projection.bias = convolution.bias

    def _convolution(self) -> tuple[Any, str]:
        raise NotImplementedError


class Idefics3Tower(Tower):
    def __init__(self, config: Mapping[str, Any]) -> None:
        Module.__init__(self)
        defaults = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}  # They are transformers'.
        given = defaults | config["vision_config"] | {"model_type": "idefics3"}
        family = "smolvlm" if config["model_type"] == "smolvlm" else "idefics3"
        own = library.module(family, "config").VisionConfig.from_dict(given)
        self.patch, self.merge, self.width = own.patch_size, config.get("scale_factor", 2), own.hidden_size
        self.heads, self.inner = own.num_attention_heads, own.intermediate_size
        self.vision_model = library.module("idefics3", "vision").VisionModel(own)
        self.vision_model.post_layernorm.eps = own.layer_norm_eps  # mlx-vlm leaves it at MLX's default.
        projection = Linear(self.width * self.merge**2, config["text_config"].get("hidden_size", 4096), bias=False)
        self.connector = Module()
        self.connector.modality_projection = Module()
        self.connector.modality_projection.proj = projection

    def sanitize(self, weights: dict[str, mx.array]) -> Any:
        return self.vision_model.sanitize(_renamed(weights, r"(?:model\.)?(?=vision_model\.|connector\.)", ""))

    def blocks(self) -> list[Block]:
        def block(layer: Any) -> Block:
            attention = layer.self_attn
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            return Block(layer.layer_norm1, projections, attention.out_proj, layer.layer_norm2, layer.mlp)

        return list(map(block, self.vision_model.encoder.layers))

    def embed(self, patches: mx.array, places: Indices, grid: tuple[int, int]) -> mx.array:
        own = self.vision_model.embeddings
        row, column = (places * own.num_patches_per_side // grid).T
        learnt: mx.array = own.position_embedding(mx.array(row * own.num_patches_per_side + column, mx.int32))
        return super().embed(patches, places, grid) + learnt

    def merged(self, hidden: mx.array) -> mx.array:
        cells = self.vision_model.post_layernorm(hidden).reshape(-1, self.width * self.merge**2)
        features: mx.array = self.connector.modality_projection.proj(cells)
        return features

    def _convolution(self) -> tuple[Any, str]:
        return self.vision_model.embeddings, "patch_embedding"


class Qwen25Tower(Tower):
    family = "qwen2_5_vl"
    rotates = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        Module.__init__(self)
        given = config["vision_config"] | {"model_type": self.family}
        own = library.module(self.family, "config").VisionConfig.from_dict(given)
        self.patch, self.merge, self.width = own.patch_size, own.spatial_merge_size, own.hidden_size
        self.heads, self.inner, self.frames = own.num_heads, own.intermediate_size, own.temporal_patch_size
        self.vision_tower = library.module(self.family, "vision").VisionModel(own)
        if self.family == "qwen2_5_vl":
            self.window = own.window_size // self.merge // self.patch

    def sanitize(self, weights: dict[str, mx.array]) -> Any:
        return self.vision_tower.sanitize(_renamed(weights, r"(?:model\.)?(?:visual|vision_tower)\.", "vision_tower."))

    def blocks(self) -> list[Block]:
        whole = self.vision_tower.config.fullatt_block_indexes
        return [
            Block(
                each.norm1, [each.attn.qkv], each.attn.proj, each.norm2, each.mlp, bool(self.window) and i not in whole
            )
            for i, each in enumerate(self.vision_tower.blocks)
        ]

    def merged(self, hidden: mx.array) -> mx.array:
        features: mx.array = self.vision_tower.merger(hidden)
        return features

    def _convolution(self) -> tuple[Any, str]:
        return self.vision_tower.patch_embed, "proj"


class Qwen3Tower(Qwen25Tower):
    family = "qwen3_vl"

    def blocks(self) -> list[Block]:
        own = self.vision_tower
        taps = dict(zip(own.deepstack_visual_indexes, own.deepstack_merger_list, strict=True))
        return [block._replace(tap=taps.get(index)) for index, block in enumerate(super().blocks())]

    def embed(self, patches: mx.array, places: Indices, grid: tuple[int, int]) -> mx.array:
        """The learnt positions are a square, which is stretched over the grid, and read between its points."""
        side, embedded = self.vision_tower.num_grid_per_side, super().embed(patches, places, grid)
        points = places * (side - 1) / np.maximum(np.array(grid) - 1, 1)
        below = points.astype(np.intp)
        for corner in ((0, 0), (0, 1), (1, 0), (1, 1)):
            row, column = np.minimum(below + corner, side - 1).T
            share = mx.array(np.prod(1 - np.abs(below + corner - points), axis=1, keepdims=True), embedded.dtype)
            embedded = embedded + share * self.vision_tower.pos_embed(mx.array(row * side + column, mx.int32))
        return embedded


_TOWERS: dict[str, Callable[[Mapping[str, Any]], Tower]] = {
    "idefics3": Idefics3Tower,
    "smolvlm": Idefics3Tower,
    "qwen2_5_vl": Qwen25Tower,
    "qwen3_vl": Qwen3Tower,
    "qwen3_vl_moe": Qwen3Tower,
}


def build(folder: Path, family: str) -> Tower:
    """Its weights are yet to be read. mlx-lm's loader sees to those that are quantised."""
    classes = _TOWERS[family], SimpleNamespace(from_dict=dict)
    tower: Tower = loaders().load_model(folder, lazy=True, get_model_classes=lambda config: classes)[0]
    tower.flatten_convolution()
    return tower


def _renamed(weights: Mapping[str, mx.array], start: str, new: str) -> dict[str, mx.array]:
    """Only the weights whose names have this `start`, with `new` in its place."""
    return {new + name[found.end() :]: weight for name, weight in weights.items() if (found := re.match(start, name))}
