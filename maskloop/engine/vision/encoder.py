"""Runs a tower a piece at a time, so that a step can stop after any of them.

A layer over a whole picture can take seconds. So the patches go in *groups*: a piece is one group's keys and values,
or its attention and feed-forward part. A group is whole cells, and whole windows where the tower has those.
"""

import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx
import numpy as np
from cachetools import LRUCache
from mlx.utils import tree_flatten

from maskloop.engine.backends.cpu import layers
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.mlx.allocator import Allocator, placement
from maskloop.engine.backends.mlx.internals import Module
from maskloop.engine.vision.towers import Block, Indices, Tower
from maskloop.images.tiles import Tile
from maskloop.images.vision import TowerCost

Pieces = Generator[int, None, mx.array]
"""It gives the multiplications that each piece took, and returns the features."""

_ROTARY_BASE = 10_000
_TILE_COPIES = 7
"""Of a tile's hidden state: itself, its queries, its keys and values both by group and joined, and one to spare."""
_GROUP_COPIES = 6
"""Of a group's widest activations."""
_SCORE_COPIES = 3
"""Of a group's attention scores, where MLX computes them."""


@dataclass(eq=False)
class Encoding:
    """One tile's way through the tower. Sequences that have the same tile share it, and any of them advances it."""

    key: tuple[str, bytes]
    pieces: Pieces | None = None
    features: mx.array | None = None
    """`[depth, tokens, width]`: the embeddings, and then what is added after each of the text model's first layers."""
    has_failed: bool = False


@dataclass
class _Group:
    cells: Indices
    places: Indices
    """`[patches, 2]`: each patch's row and column."""
    windows: Indices
    hidden: mx.array
    attending: tuple[mx.array, ...] = ()
    """Its queries, keys and values in the current layer, each `[1, heads, patches, size]`."""


def cost_of(tower: Tower, text_width: int, group_patches: int, *, on_kernel: bool) -> TowerCost:
    cell, depth = tower.merge**2, tower.depth
    patches = group_patches + cell * (tower.window or 1) ** 2
    scores = 0 if on_kernel else _SCORE_COPIES * 4 * tower.heads * patches
    token_bytes = cell * (_TILE_COPIES * 4 * tower.width + scores) + 3 * 4 * depth * text_width
    widest = max(tower.inner, 3 * tower.width, 3 * tower.frames * tower.patch**2)
    return TowerCost(token_bytes, patches * (_GROUP_COPIES * 4 * widest + _SCORE_COPIES * 4 * tower.heads * patches))


class Encoder:
    """It takes the tower over and reads its weights. Features are kept for a while, in `kept_bytes`, so a picture skips
    the tower even where the text before it differs and no cached prefix can serve."""

    def __init__(
        self, tower: Tower, settings: Mapping[str, Any], kernel: Kernel | None, group_patches: int, kept_bytes: int
    ) -> None:
        """`settings` are the processor's."""
        self._tower, self._group_patches = tower, group_patches
        self._dtype = mx.float32 if kernel else tower.patch_projection.weight.dtype
        self._attend: Callable[..., mx.array] = mx.fast.scaled_dot_product_attention
        packed = 0
        if kernel:
            packed, self._attend = layers.tune(tower, kernel, many_rows=True), partial(layers.attention, kernel)
        network: Module = tower
        mx.eval(network.parameters())
        mx.clear_cache()
        unpacked: Any = tree_flatten(network.parameters())
        self.nbytes = packed + sum(int(weight.nbytes) for _, weight in unpacked) + kept_bytes
        self.seconds = 0.0
        """The time that it has worked for."""
        self._allocator = Allocator(on_host=kernel is not None)
        self._scale, self._shift = _normalisation(settings)
        self._kept = LRUCache[tuple[str, bytes], mx.array](kept_bytes, getsizeof=lambda features: features.nbytes)
        self._open = WeakValueDictionary[tuple[str, bytes], Encoding]()

    def encoding(self, tile: Tile, scope: str) -> Encoding:
        """It does no work. Hold the result for as long as its features are needed."""
        key = scope, tile.key
        if (found := self._open.get(key)) is None or found.has_failed:
            features = self._kept.get(key)
            found = self._open[key] = Encoding(key, self._pieces(tile) if features is None else None, features)
        return found

    def advance(self, encoding: Encoding, multiplications: int) -> None:
        """Runs pieces until they have taken so many multiplications, and at least one."""
        assert encoding.pieces is not None
        began = time.perf_counter()
        try:
            with placement(on_host=self._allocator.on_host):
                while (multiplications := multiplications - next(encoding.pieces)) > 0:
                    pass
        except StopIteration as end:
            encoding.pieces, encoding.features = None, end.value
            if end.value.nbytes <= self._kept.maxsize:
                self._kept[encoding.key] = end.value
        except Exception:
            encoding.has_failed = True
            raise
        self._allocator.give_back()
        self.seconds += time.perf_counter() - began

    def _pieces(self, tile: Tile) -> Pieces:
        tower, groups, features = self._tower, list[_Group](), list[mx.array]()
        for cells, windows in self._grouped(tile):
            groups.append(self._embed(tile, cells, windows))
            yield len(groups[-1].places) * tower.width * 3 * tower.frames * tower.patch**2
        for block in tower.blocks():
            yield from self._run_block(block, groups)
            if block.tap:
                features.append((yield from self._merge(block.tap, groups)))
        mx.eval(stacked := mx.stack([(yield from self._merge(tower.merged, groups)), *features]))
        return stacked

    def _grouped(self, tile: Tile) -> list[tuple[Indices, Indices]]:
        """Each group's cells, and the window of each cell."""
        side, cells = self._tower.window or 1, np.arange(tile.rows * tile.columns)
        windows = cells // tile.columns // side * tile.columns + cells % tile.columns // side
        cells = np.argsort(windows, kind="stable")
        windows = windows[cells]
        each = max(self._group_patches // self._tower.merge**2, 1)
        cuts = np.unique(np.searchsorted(windows, windows[each::each]))
        return list(zip(*(np.split(array, cuts[cuts > 0]) for array in (cells, windows)), strict=True))

    def _embed(self, tile: Tile, cells: Indices, windows: Indices) -> _Group:
        tower, side, merge = self._tower, self._tower.patch, self._tower.merge
        corners = np.stack(np.divmod(cells, tile.columns), axis=1) * merge
        places = (corners[:, None] + np.stack(np.divmod(np.arange(merge**2), merge), axis=1)).reshape(-1, 2)
        grid = tile.rows * merge, tile.columns * merge
        picture = np.frombuffer(tile.pixels, np.uint8).reshape(tile.size[1], tile.size[0], 3)
        by_patch = picture[: grid[0] * side, : grid[1] * side].reshape(grid[0], side, grid[1], side, 3)
        patches = (by_patch[places[:, 0], :, places[:, 1]] * self._scale + self._shift).reshape(len(places), -1)
        mx.eval(hidden := tower.embed(mx.array(np.tile(patches, tower.frames), self._dtype), places, grid))
        return _Group(cells, places, np.repeat(windows, merge**2), hidden)

    def _run_block(self, block: Block, groups: list[_Group]) -> Generator[int, None, None]:
        width, heads = self._tower.width, self._tower.heads
        for group in groups:
            group.attending = self._project(block, group)
            mx.eval(group.attending)
            yield len(group.places) * 3 * width**2
        whole = [] if block.in_windows else [mx.concatenate([g.attending[i] for g in groups], axis=2) for i in (1, 2)]
        for group in groups:
            (queries, *own), group.attending = group.attending, ()
            keys, values = whole or own
            mask = None if whole else mx.array(group.windows[:, None] == group.windows)
            mixed = self._attend(queries, keys, values, scale=(width // heads) ** -0.5, mask=mask)
            hidden = group.hidden + block.out(mixed[0].swapaxes(0, 1).reshape(-1, width))
            group.hidden = hidden + block.mlp(block.mlp_norm(hidden))
            mx.eval(group.hidden)
            yield len(group.places) * width * (width + 2 * self._tower.inner + 2 * keys.shape[2])

    def _project(self, block: Block, group: _Group) -> tuple[mx.array, ...]:
        normed, count, heads = block.attention_norm(group.hidden), len(group.places), self._tower.heads
        parts = [projection(normed) for projection in block.projections]
        parts = parts if len(parts) == 3 else list(mx.split(parts[0], 3, axis=-1))
        queries, keys, values = (part.reshape(1, count, heads, -1).swapaxes(1, 2) for part in parts)
        if self._tower.rotates:
            queries, keys = _rotated([queries, keys], group.places)
        return queries, keys, values

    def _merge(self, merger: Callable[[mx.array], mx.array], groups: list[_Group]) -> Pieces:
        """Returns `[tokens, width]`, in the prompt's order."""
        merged = []
        for group in groups:
            merged.append(merger(group.hidden))
            mx.eval(merged[-1])
            yield group.hidden.size * (self._tower.width * self._tower.merge**2 + merged[-1].shape[1])
        order = np.argsort(np.concatenate([group.cells for group in groups]))
        mx.eval(features := mx.concatenate(merged)[mx.array(order, mx.int32)])
        return features


def _rotated(arrays: list[mx.array], places: Indices) -> list[mx.array]:
    """Half of a head's pairs turn by the patch's row, and half by its column. A pair has one feature in each half."""
    quarter = arrays[0].shape[-1] // 4
    angles = (places[:, :, None] * float(_ROTARY_BASE) ** (-np.arange(quarter) / quarter)).reshape(len(places), -1)
    cos, sin = mx.array(np.cos(angles), mx.float32), mx.array(np.sin(angles), mx.float32)
    halves = (mx.split(array, 2, axis=-1) for array in arrays)
    return [mx.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(a.dtype) for a, b in halves]


def _normalisation(settings: Mapping[str, Any]) -> tuple[Any, Any]:
    """What each channel's bytes are multiplied by, and what is then added."""
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    mean, spread = (np.array(settings.get(name) or 0.5) for name in ("image_mean", "image_std"))
    if not settings.get("do_normalize", True):
        mean, spread = np.array(0), np.array(1)
    return (scale / spread).astype(np.float32), (-mean / spread).astype(np.float32)
