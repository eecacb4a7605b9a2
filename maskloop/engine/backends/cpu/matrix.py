"""A layer's weights, packed for the kernel as native/packing.h says."""

import math
import platform
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import ArrayLike, NDArray

from maskloop import limits
from maskloop.engine.backends.cpu.jobs import CHUNK, Bytes, CLinear, CMatrix, CSource, Floats, Format, address
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.cpu.memory import Arena
from maskloop.sizing.model.quantising import bits_for

_FLOATS = {mx.float32: Format.FLOAT32, mx.bfloat16: Format.BFLOAT16, mx.float16: Format.FLOAT16}
_QUANTISED = {8: Format.BITS8, 4: Format.BITS4}
_CHUNK_LENGTH = 65_000
"""Of 16-bit weights. Times the length of a chunk of inputs, it just fits a sum of 32 bits."""


@dataclass(frozen=True)
class Stored:
    """A matrix `[outputs, inputs]`, or a mixture's `[experts, outputs, inputs]`, as MLX holds it. If it has `scales`,
    `weight` is words of `bits` to each weight."""

    weight: mx.array
    bias: mx.array | None = None
    scales: mx.array | None = None
    offsets: mx.array | None = None
    bits: int = 0
    group: int = 0
    mode: str = "affine"

    @classmethod
    def of(cls, layer: Any) -> "Stored":
        """`layer` is a linear layer, an embedding or a mixture's linear layers, quantised or not."""
        scheme = (
            (layer.scales, layer.get("biases"), layer.bits, layer.group_size, layer.mode) if "scales" in layer else ()
        )
        return cls(layer.weight, layer.get("bias"), *scheme)

    @property
    def inputs(self) -> int:
        return self.weight.shape[-1] * 32 // (self.bits or 32)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.weight.shape[:-1], self.inputs

    @property
    def is_native(self) -> bool:
        """Whether the kernel runs it as it is stored."""
        is_known = self.mode == "affine" and self.bits in limits.KERNEL_BITS and self.group in limits.KERNEL_GROUPS
        return self.scales is None or is_known

    def narrowed(self, path: str, quantize: int | None) -> int | None:
        """The bits that the model's setting gives the layer at `path`, or None if it stays as it is."""
        bits = bits_for(path, self.weight.shape[-2], self.inputs, quantize)
        return None if bits and self.is_native and 0 < self.bits <= bits else bits

    def part(self, first: int, last: int) -> "Stored":
        """Some of the outputs, of a layer that holds several matrices."""
        arrays = {name: getattr(self, name) for name in ("weight", "bias", "scales", "offsets")}
        return replace(self, **{name: array[first:last] for name, array in arrays.items() if array is not None})

    def widened(self) -> "Stored":
        if self.scales is None:
            return self
        weight = mx.dequantize(self.weight, self.scales, self.offsets, self.group, self.bits, self.mode)
        return Stored(weight.astype(mx.bfloat16), self.bias)


class PackedMatrix:
    """Weights stay in as many bytes as they took, unless they are to be quantised, or are in a quantisation that the
    kernel doesn't run, which widens to bfloat16. Raises `ValueError` if the stored arrays disagree."""

    def __init__(
        self,
        kernel: Kernel,
        stored: Stored,
        bits: int | None = None,
        balance: Floats | None = None,
        arena: Arena | None = None,
    ) -> None:
        """With `bits` it quantises the weights, under the `balance` that calibration gives."""
        self._kernel, self._arena, self._balance = kernel, arena or kernel.arena, balance if bits else None
        *experts, self.outputs, _ = stored.weight.shape
        self.inputs, self.experts = stored.inputs, math.prod(experts)
        if bits and (self.inputs % CHUNK or (balance is not None and balance.shape != (self.inputs,))):
            raise ValueError(f"a layer of {self.inputs} inputs can't be quantised")
        self.panel: int = kernel.calls.panel
        self.panels = -(-self.outputs // self.panel)
        self.job = CMatrix(inputs=self.inputs, outputs=self.outputs, experts=self.experts, panels=self.panels)
        self.job.balance = address(self._balance)
        if bits or not stored.is_native:
            stored = stored.widened()
        self._weights = self._pack_affine(stored) if stored.bits else self._pack_floats(stored.weight, bits)
        self._bias = None if stored.bias is None else self._padded(stored.bias, (*experts, self.outputs))
        self.job.bias = address(self._bias)
        self.nbytes: int = self._weights.nbytes + (0 if self._bias is None else self._bias.nbytes)

    def apply(self, x: Floats, columns: NDArray[np.intp] | None = None) -> Floats:
        """`[..., inputs]` to `[..., outputs]`; or to `[..., len(columns)]`, reading only the panels that hold those."""
        needed = None if columns is None else self.panels_of(columns)
        y = self._multiply(x, CLinear(needed=address(needed), rows=math.prod(x.shape[:-1]))).reshape(*x.shape[:-1], -1)
        return y[..., : self.outputs] if columns is None else y.take(columns, axis=-1)

    def apply_experts(self, x: Floats, experts: NDArray[np.integer]) -> Floats:
        """`[..., inputs]` to `[..., outputs]`, each row by its own expert. The rows and `experts` broadcast together.
        Each expert's weights are read once, for all its rows."""
        rows, experts = np.broadcast_arrays(np.arange(math.prod(x.shape[:-1])).reshape(x.shape[:-1]), experts)
        by_expert = np.argsort(experts, axis=None, kind="stable")
        used, firsts, counts = np.unique(experts.ravel()[by_expert], return_index=True, return_counts=True)
        if used.size and not 0 <= used[0] <= used[-1] < self.experts:
            raise ValueError(f"a layer of {self.experts} experts was asked for expert {used[0]} to {used[-1]}")
        order, routes = rows.ravel()[by_expert], np.stack([used, firsts, firsts + counts], axis=1, dtype=np.intp)
        job = CLinear(order=address(order), routes=address(routes), rows=len(order), route_count=len(routes))
        y = np.empty((len(order), self.outputs), np.float32)
        y[by_expert] = self._multiply(x, job)[:, : self.outputs]
        return y.reshape(*rows.shape, self.outputs)

    def rows(self, ids: ArrayLike) -> Floats:
        """The matrix's rows, `[*ids.shape, inputs]`: a tied embedding needs no second copy."""
        known = self.checked(ids)
        rows = np.empty((*known.shape, self.inputs), np.float32)
        self._kernel.calls.look_up(self.job, address(known), known.size, address(rows))
        return rows

    def panels_of(self, ids: ArrayLike) -> Bytes:
        """For each panel, whether it holds one of these outputs."""
        needed = np.zeros(self.experts * self.panels, np.uint8)
        needed[self.checked(ids) // self.panel] = 1
        return needed

    def checked(self, ids: ArrayLike) -> NDArray[np.intp]:
        """Ids of outputs, counted on through the experts, fit to hand to C. Raises `ValueError` if one is not."""
        known, count = np.asarray(ids, np.intp, order="C"), self.experts * self.outputs
        if known.size and known.view(np.uintp).max() >= count:
            stray = known[(known < 0) | (known >= count)][0]
            raise ValueError(f"token id {stray} is outside the model's vocabulary of {count}")
        return known

    def _multiply(self, x: Floats, job: CLinear) -> Floats:
        if x.shape[-1] != self.inputs:
            raise ValueError(f"a layer of {self.inputs} inputs was given {x.shape[-1]}")
        x, y = np.ascontiguousarray(x, np.float32), np.empty((job.rows, self.panels * self.panel), np.float32)
        job.x, job.y = address(x), address(y)
        if not self._kernel.calls.linear(self._kernel.pool, self.job, job):
            raise MemoryError
        return y

    def _pack_floats(self, weight: mx.array, bits: int | None) -> Bytes:
        if weight.dtype not in _FLOATS or (weight.dtype == mx.bfloat16 and self.inputs % 2):
            weight = weight.astype(mx.float32)
        job, source = self.job, _FLOATS[weight.dtype]
        if bits is None:
            job.format = self._kernel.calls.bfloat16_format if source == Format.BFLOAT16 else source
            return self._pack(source, self.inputs * weight.itemsize, weight)
        job.format, job.scale_format, job.group, job.run = _QUANTISED[bits], Format.BFLOAT16, CHUNK, CHUNK
        return self._pack(source, self.inputs * bits // 8 + self.inputs // CHUNK * 2, weight)

    def _pack_affine(self, stored: Stored) -> Bytes:
        words, scales, offsets, job = stored.weight, stored.scales, stored.offsets, self.job
        assert scales is not None
        shape = *words.shape[:-1], self.inputs / stored.group
        if words.dtype != mx.uint32 or offsets is None or not scales.shape == offsets.shape == shape:
            raise ValueError(f"weights of shape {words.shape} in {stored.bits} bits can't have {scales.shape} scales")
        if scales.dtype != offsets.dtype or scales.dtype not in _FLOATS:
            scales, offsets = scales.astype(mx.float32), offsets.astype(mx.float32)
        job.format, job.scale_format, job.affine = _QUANTISED[stored.bits], _FLOATS[scales.dtype], True
        # Beside weights of 8 bits, the inputs' rounding is most of the error, so they get a scale more often.
        job.group, job.run = stored.group, min(stored.group, CHUNK if stored.bits == 4 else CHUNK // 2)
        column_bytes = 4 * words.shape[-1] + 2 * scales.shape[-1] * scales.itemsize
        return self._pack(job.format, column_bytes, words, scales, offsets)

    def _pack(self, source: int, column_bytes: int, *arrays: mx.array) -> Bytes:
        held = [np.ascontiguousarray(_bits(array)) for array in arrays]
        self.job.panel_bytes = column_bytes * self.panel
        packed = self._arena.take(self.experts * self.panels * self.job.panel_bytes)
        self.job.weights = address(packed)
        self._kernel.calls.pack(self._kernel.pool, self.job, CSource(*map(address, held), format=source))
        return packed

    def _padded(self, bias: mx.array, shape: tuple[int, ...]) -> Floats:
        if bias.shape != shape:
            raise ValueError(f"a layer of {self.outputs} outputs has a bias of shape {bias.shape}")
        floats = np.asarray(bias.astype(mx.float32)).reshape(self.experts, self.outputs)
        return np.ascontiguousarray(np.pad(floats, ((0, 0), (0, -self.outputs % self.panel))))


class IntegerMatrix(PackedMatrix):
    """A matrix of floats as 16-bit integers, with a scale for each output. x86 multiplies those faster, which pays
    where every pass has many rows. With their inputs' rounding, a product is right to about 1 part in 10,000."""

    def __init__(self, kernel: Kernel, stored: Stored) -> None:
        weight = np.array(stored.weight.astype(mx.float32))
        squares = np.add.reduceat(np.square(weight), np.arange(0, stored.inputs, CHUNK), axis=1)
        scales = np.maximum(np.sqrt(squares.max(axis=1)) / _CHUNK_LENGTH, np.abs(weight).max(axis=1) / 32_767) + 1e-20
        weight /= scales[:, None]
        integers = mx.array(weight.round(out=weight).astype(np.int16))
        bias = None if stored.bias is None else stored.bias / mx.array(scales)
        super().__init__(kernel, Stored(integers.view(mx.bfloat16), bias))  # The two formats are laid out alike.
        self._scales = self._padded(mx.array(scales), (self.outputs,))
        self.job.format, self.job.scales = Format.INT16, address(self._scales)
        self.nbytes += self._scales.nbytes

    @staticmethod
    def suits(stored: Stored) -> bool:
        is_plain = stored.scales is None and stored.weight.ndim == 2 and stored.inputs % 2 == 0
        return is_plain and platform.machine() == "x86_64"


def _bits(array: mx.array) -> NDArray[Any]:
    """The array in numpy, which has no bfloat16 and so takes that as 16-bit integers."""
    return np.asarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)
