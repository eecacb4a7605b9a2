"""MLX's `Module`, which its package exports in a way that type checkers can't follow."""

from mlx.nn.layers.base import Module

__all__ = ["Module"]
