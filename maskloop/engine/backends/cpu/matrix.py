"""Weight matrices packed for the kernel. linear.h describes the layout.

Quantised weights speed up a pass of one position, which waits for memory, but not one of many.
"""

from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import ArrayLike, NDArray

from maskloop import limits
from maskloop.engine.backends.cpu.kernel import Bytes, CMatrix, Floats, Format, Kernel, address

_FLOATS = {mx.float32: Format.FLOAT32, mx.bfloat16: Format.BFLOAT16, mx.float16: Format.FLOAT16}


class PackedMatrix:
    """A weight matrix `[outputs, inputs]` and its bias. The weights take as many bytes as they did."""

    def __init__(self, kernel: Kernel, weight: mx.array, bias: mx.array | None = None, affine: Any = None) -> None:
        """`affine` is the weight's layer, if a weight there is its bits times its group's scale, plus an offset."""
        self._kernel, self._lanes = kernel, kernel.lanes
        self.outputs, self.inputs = weight.shape
        self.panel = 2 * self._lanes
        self.panels = -(-self.outputs // self.panel)
        self.job = CMatrix(outputs=self.outputs, panels=self.panels)
        self._weights = self._pack(self._floats(weight) if affine is None else self._quantised(weight, affine))
        self._bias = None
        if bias is not None:
            if bias.shape != (self.outputs,):
                raise ValueError(f"a layer of {self.outputs} outputs has a bias of shape {bias.shape}")
            self._bias = np.pad(np.asarray(bias.astype(mx.float32)), (0, -self.outputs % self.panel))
        self.job.weights, self.job.bias = address(self._weights), address(self._bias)
        self.job.inputs, self.job.panel_bytes = self.inputs, self._weights.nbytes // self.panels
        self.nbytes: int = self._weights.nbytes + (0 if self._bias is None else self._bias.nbytes)

    @classmethod
    def of(cls, kernel: Kernel, layer: Any) -> "PackedMatrix":
        """Packs a linear layer or an embedding. A quantisation that the kernel doesn't run widens to bfloat16."""
        weight, affine = layer.weight, None
        if "scales" in layer:
            bits, group, offsets = layer.bits, layer.group_size, layer.get("biases")
            if layer.mode == "affine" and bits in limits.KERNEL_BITS and group in limits.KERNEL_GROUPS:
                affine = layer
            else:
                weight = mx.dequantize(weight, layer.scales, offsets, group, bits, layer.mode).astype(mx.bfloat16)
        return cls(kernel, weight, layer.get("bias"), affine)

    def apply(self, x: Floats, columns: NDArray[np.intp] | None = None) -> Floats:
        """`[..., inputs]` to `[..., outputs]`; or to `[..., len(columns)]`, reading only the panels that hold those."""
        if x.shape[-1] != self.inputs:
            raise ValueError(f"a layer of {self.inputs} inputs was given {x.shape[-1]}")
        x = np.ascontiguousarray(x, np.float32)
        y = np.empty((*x.shape[:-1], self.panels * self.panel), np.float32)
        needed = None if columns is None else self.panels_of(columns)
        arguments = address(x), address(y), x.size // self.inputs, address(needed)
        if not self._kernel.library.linear(self._kernel.pool, self._lanes, self.job, *arguments):
            raise MemoryError
        return y[..., : self.outputs] if columns is None else y.take(columns, axis=-1)

    def rows(self, ids: ArrayLike) -> Floats:
        """The matrix's rows, `[*ids.shape, inputs]`: a tied embedding needs no second copy."""
        known = self.checked(ids)
        rows = np.empty((*known.shape, self.inputs), np.float32)
        self._kernel.library.look_up(self._lanes, self.job, address(known), known.size, address(rows))
        return rows

    def panels_of(self, ids: ArrayLike) -> Bytes:
        """For each panel, whether it holds one of these outputs."""
        needed = np.zeros(self.panels, np.uint8)
        needed[self.checked(ids) // self.panel] = 1
        return needed

    def checked(self, ids: ArrayLike) -> NDArray[np.intp]:
        """Ids of outputs, fit to hand to C. Raises `ValueError` if one is not."""
        known = np.asarray(ids, np.intp, order="C")
        if known.size and known.view(np.uintp).max() >= self.outputs:
            stray = known[(known < 0) | (known >= self.outputs)][0]
            raise ValueError(f"token id {stray} is outside the model's vocabulary of {self.outputs}")
        return known

    def _floats(self, weight: mx.array) -> list[NDArray[Any]]:
        if weight.dtype not in _FLOATS or (weight.dtype == mx.bfloat16 and self.inputs % 2):
            weight = weight.astype(mx.float32)
        self.job.format = _FLOATS[weight.dtype]
        bits = np.ascontiguousarray(_bits(weight))
        return [(bits if weight.dtype == mx.float16 else bits.view(np.uint32))[:, None]]

    def _quantised(self, words: mx.array, affine: Any) -> list[NDArray[Any]]:
        self.inputs = words.shape[1] * 32 // affine.bits
        scales, offsets = affine.scales, affine.get("biases")
        shape = self.outputs, self.inputs / affine.group_size
        if words.dtype != mx.uint32 or not scales.shape == offsets.shape == shape:
            raise ValueError(f"weights of shape {words.shape} in {affine.bits} bits can't have {scales.shape} scales")
        if scales.dtype != offsets.dtype or scales.dtype not in _FLOATS:
            scales, offsets = scales.astype(mx.float32), offsets.astype(mx.float32)
        self.job.format = {8: Format.BITS8, 4: Format.BITS4}[affine.bits]
        self.job.group, self.job.scale_format = affine.group_size, _FLOATS[scales.dtype]
        return [_bits(array).reshape(*scales.shape, -1) for array in (scales, offsets, words)]

    def _pack(self, parts: list[NDArray[Any]]) -> Bytes:
        """Each part is `[outputs, groups, units]`. A panel holds, for each group, each part's `[units, panel]`."""
        groups, whole = parts[0].shape[1], self.outputs // self.panel
        sizes = [part[0, 0].nbytes * self.panel for part in parts]
        packed = self._kernel.arena.take(self.panels * groups * sum(sizes)).reshape(self.panels, groups, -1)
        for part, place in zip(parts, np.split(packed, np.cumsum(sizes[:-1], dtype=int), axis=2), strict=True):
            target = place.view(part.dtype).reshape(self.panels, groups, -1, self.panel).transpose(0, 3, 1, 2)
            target[:whole] = part[: whole * self.panel].reshape(target[:whole].shape)
            target[whole:, : self.outputs % self.panel] = part[whole * self.panel :]
        return packed


def _bits(array: mx.array) -> NDArray[Any]:
    """The array in numpy, which has no bfloat16 and so takes that as 16-bit integers."""
    return np.asarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)
