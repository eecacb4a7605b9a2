"""Which matrices `quantize` narrows, and to how many bits. Sizing and both backends follow this one rule."""

import re

from maskloop import limits
from maskloop.errors import ArgumentError

_ROUTER = re.compile(r"router|(^|\.)(gate|wg|shared_expert_gate)$")
_VOCABULARY = re.compile(r"embed|wte|lm_head|^(model\.)?output$")


def check_quantize(quantize: object) -> None:
    """Raises `ArgumentError`."""
    if quantize is not None and (type(quantize) is not int or quantize not in limits.KERNEL_BITS):
        raise ArgumentError(f"quantize must be 8 or 4, or None for the checkpoint as it is, not {quantize!r:.40}")


def bits_for(path: str, outputs: int, inputs: int, quantize: int | None) -> int | None:
    """None for a matrix that stays as it is. A mixture's router and other thin matrices would save nothing, and small
    errors there change a token's whole path. The embedding and the head keep 8 bits, since no later layer averages out
    their errors."""
    if quantize is None or inputs % limits.KERNEL_CHUNK or outputs < limits.KERNEL_CHUNK or _ROUTER.search(path):
        return None
    return 8 if _VOCABULARY.search(path) else quantize
