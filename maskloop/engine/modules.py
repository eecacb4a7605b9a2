from mlx.nn import Module
