"""`quantize` on the MLX backend: MLX's own affine quantisation, which its kernels run."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_map_with_path

from maskloop import limits
from maskloop.engine.backends.mlx.internals import Module
from maskloop.sizing.model.quantising import bits_for


def quantise(network: Module, quantize: int) -> None:
    """Given lazy weights, it holds only one unquantised matrix at a time."""
    allows = getattr(network, "quant_predicate", None) or (lambda *_: True)
    is_read = any(map(_reads_its_embedding, network.modules()))

    def narrow(path: str, layer: Any) -> Any:
        is_quantised = "scales" in layer
        if not (is_quantised or hasattr(layer, "to_quantized")) or (is_read and path.endswith("embed_tokens")):
            return layer
        *_, outputs, inputs = layer.weight.shape
        bits = bits_for(path, outputs, inputs * 32 // layer.bits if is_quantised else inputs, quantize)
        if bits is None or (is_quantised and layer.bits <= bits) or not allows(path, layer):
            return layer
        if is_quantised:
            return _requantised(layer, bits)
        narrowed = layer.to_quantized(group_size=limits.MLX_GROUPS[bits], bits=bits)
        mx.eval(narrowed.parameters())
        layer.clear()
        return narrowed

    network.update_modules(tree_map_with_path(narrow, network.leaf_modules(), is_leaf=Module.is_module))
    network.eval()


def _reads_its_embedding(module: Module) -> bool:
    """A few models without a head multiply by the embedding's weight themselves, so that must stay floats."""
    code = getattr(type(module).__call__, "__code__", None)
    return code is not None and "lm_head" not in module and {"embed_tokens", "weight"} <= set(code.co_names)


def _requantised(layer: Any, bits: int) -> Any:
    weight = mx.dequantize(layer.weight, layer.scales, layer.get("biases"), layer.group_size, layer.bits, layer.mode)
    layer.group_size, layer.bits, layer.mode = limits.MLX_GROUPS[bits], bits, "affine"
    layer.weight, layer.scales, layer.biases = mx.quantize(weight, layer.group_size, bits)
    mx.eval(layer.parameters())
    return layer
