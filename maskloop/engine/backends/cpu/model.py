"""A model's weights and settings, as the decoder takes them."""

import ctypes
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.normalization import LayerNorm
from mlx.nn.layers.positional_encoding import RoPE
from mlx_lm.models.cache import RotatingKVCache, make_prompt_cache

from maskloop.engine.backends.cpu.calibration import Calibration, needs_calibration, sample_tokens
from maskloop.engine.backends.cpu.family import Paths, family_of, matrices_of, text_model
from maskloop.engine.backends.cpu.jobs import CLayer, CModel, CNorm, CRotation, Floats, address
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.cpu.matrix import PackedMatrix, Stored
from maskloop.engine.backends.mlx.internals import rope_amplitude, rope_periods

_HEAD_NORMS = ("query_norm", "key_norm")

_Rotation = tuple[tuple[float, ...], bool, float]
"""The fields of `CRotation`: its rates, whether it is traditional, and its amplitude."""


class PackedModel:
    """Takes the weights of a model that the decoder `serves`, and leaves it empty. Given lazy weights, it holds only
    one unpacked matrix at a time, or one layer while it calibrates. Raises `ValueError` if a shape disagrees with the
    config."""

    def __init__(self, network: Any, kernel: Kernel, quantize: int | None = None, bos: int | None = None) -> None:
        """`bos` is the token that starts the model's texts, for calibration."""
        network = text_model(network)
        family, args, attention = family_of(network), network.args, network.layers[0].self_attn
        assert family is not None, "the decoder serves the model"
        self._kernel, self._quantize, self._family, self._args = kernel, quantize, family, args
        self._held: list[PackedMatrix | Floats] = []
        self._width, heads, groups = args.hidden_size, args.num_attention_heads, args.num_key_value_heads
        self._size = size = getattr(attention, "head_dim", None) or attention.rope.dims
        if size % 2 or heads % groups:
            raise ValueError(f"{heads} heads of size {size} can't share {groups} key heads")
        self._outputs = {"query": heads * size, "key": groups * size, "value": groups * size}

        self.embedding = self.head = self._vocabulary(network.model.embed_tokens, "embed_tokens")
        if "lm_head" in network:
            self.head = self._vocabulary(network.lm_head, "lm_head")
        mx.clear_cache()  # No layer could reuse buffers this large, so MLX would keep them to the end of the load.
        self.layers = (CLayer * len(network.layers))()
        window = self._place_windows(network)
        self._rotations = self._place_rotations([layer.self_attn.rope for layer in network.layers])
        settings = family.settings(args)
        self.job = CModel(
            embedding=self.embedding.job,
            head=self.head.job,
            norm=self._norm(network.model[family.final_norm], self._width, settings.logit_scale),
            layers=ctypes.addressof(self.layers),
            rotations=ctypes.addressof(self._rotations),
            depth=len(self.layers),
            sliding_depth=sum(layer.slides for layer in self.layers),
            rotation_count=len(self._rotations),
            heads=heads,
            groups=groups,
            head_size=size,
            window=window,
            activation=family.activation,
            parallel="mlp_norm" not in family.norms,
            renormalise=settings.renormalise,
            attention_scale=getattr(attention, "scale", size**-0.5),
            embedding_scale=settings.embedding_scale,
            residual_scale=settings.residual_scale,
        )
        calibration = None
        if needs_calibration(network, quantize):
            calibration = Calibration(kernel, self.job, self.embedding.rows(sample_tokens(args.vocab_size, bos)))
        for job, layer in zip(self.layers, network.layers, strict=True):
            self._pack_layer(job, layer, calibration)
        self.nbytes = sum(part.nbytes for part in self._held)

    def _vocabulary(self, module: Any, path: str) -> PackedMatrix:
        stored = Stored.of(module)
        _check(stored.shape, (self._args.vocab_size, self._width))
        module.clear()
        self._held.append(matrix := PackedMatrix(self._kernel, stored, stored.narrowed(path, self._quantize)))
        return matrix

    def _pack_layer(self, job: CLayer, layer: Any, calibration: Calibration | None) -> None:
        modules, paths = dict(layer.named_modules()), matrices_of(self._family, layer)
        for name, path in self._family.norms.items():
            setattr(job, name, self._norm(modules[path], self._size if name in _HEAD_NORMS else self._width))
        matrices = self._take_matrices(modules, paths)
        job.chosen = self._args.num_experts_per_tok if "router" in paths else 1
        if "router" in paths and not 0 < job.chosen <= (experts := matrices["router"][0].shape[0]):
            raise ValueError(f"a token can't go to {job.chosen} of {experts} experts")
        balances = calibration.run(job, matrices) if calibration else {}
        for name in list(matrices):  # Each is let go once it is packed.
            self._held.append(matrix := PackedMatrix(self._kernel, *matrices.pop(name), balances.get(name)))
            setattr(job, name, matrix.job)

    def _take_matrices(self, modules: dict[str, Any], paths: Paths) -> dict[str, tuple[Stored, int | None]]:
        """Each of a layer's matrices under its name in the decoder, with the bits that it is to be narrowed to."""
        width, inner = self._width, Stored.of(modules[paths["down"]]).inputs
        experts = modules[paths["router"]].weight.shape[:1] if "router" in paths else ()
        shapes: dict[str, tuple[int, ...]] = {name: (outputs, width) for name, outputs in self._outputs.items()}
        shapes |= {"out": (width, self._outputs["query"]), "router": (*experts, width)}
        shapes |= {"gate": (*experts, inner, width), "up": (*experts, inner, width), "down": (*experts, width, inner)}
        matrices = {}
        for joined, path in paths.items():
            names, whole = joined.split(), Stored.of(modules[path])
            modules[path].clear()
            ends = list(accumulate((shapes[name][-2] for name in names), initial=0))
            _check(whole.shape, (*shapes[names[0]][:-2], ends[-1], shapes[names[0]][-1]))
            for name, (first, last) in zip(names, pairwise(ends), strict=True):
                matrices[name] = whole.part(first, last) if names[1:] else whole, whole.narrowed(path, self._quantize)
        return matrices

    def _norm(self, norm: Any, size: int, scale: float = 1) -> CNorm:
        """Its result is multiplied by `scale`."""
        arrays = [norm.weight, norm.bias] if type(norm) is LayerNorm else [norm.weight]
        floats = [np.array(array.astype(mx.float32), order="C") for array in arrays]
        floats[0] += self._family.norm_offset
        for array in floats:
            _check(array.shape, (size,))
            array *= scale
        self._held += floats
        return CNorm(*map(address, floats), epsilon=norm.eps)

    def _place_windows(self, network: Any) -> int:
        """Marks the layers that slide, and returns their window. Most have a cache of that size in mlx-lm, but
        SmolLM3's keep every token and only mask the old ones."""
        masks = (self._args.sliding_window if getattr(each, "use_sliding", False) else None for each in network.layers)
        windows = [
            cache.max_size if type(cache) is RotatingKVCache else mask
            for cache, mask in zip(make_prompt_cache(network), masks, strict=True)
        ]
        for index, (layer, window) in enumerate(zip(self.layers, windows, strict=True)):
            if window is not None and window < 1:
                raise ValueError(f"its sliding window of {window} holds no token")
            layer.slides, layer.ordinal = window is not None, windows[:index].count(window)
        return max(window or 0 for window in windows)

    def _place_rotations(self, ropes: list[Any]) -> "ctypes.Array[CRotation]":
        """Layers that turn alike share a rotation, so that a pass works out its sines only once."""
        distinct: dict[_Rotation, int] = {}
        for layer, rope in zip(self.layers, ropes, strict=True):
            layer.rotation = distinct.setdefault(_rotation(rope, self._size), len(distinct))
        self._rates = [np.array(rates, np.float64) for rates, _, _ in distinct]
        jobs = (
            CRotation(address(rates), len(rates), *key[1:]) for rates, key in zip(self._rates, distinct, strict=True)
        )
        return (CRotation * len(distinct))(*jobs)


def _rotation(rope: Any, head_size: int) -> _Rotation:
    """A layer without positions has no rope, or one with no settings. It turns none of its features."""
    periods: Any = rope_periods(rope)
    if type(rope) is RoPE:
        periods = float(rope.base) ** (np.arange(0, rope.dims, 2) / rope.dims) / rope.scale
    if periods is None:
        return (), False, 1
    if 2 * periods.size > head_size:
        raise ValueError(f"its rotary embedding turns {2 * periods.size} features of a head of {head_size}")
    rates = 1 / np.array(periods).astype(np.float64)
    return tuple(rates), getattr(rope, "traditional", False), rope_amplitude(rope)


def _check(shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ValueError(f"it has weights of shape {shape} where its config gives {expected}")
