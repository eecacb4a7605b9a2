"""Runs any mlx-lm model on MLX, as a Mac or a CUDA machine does."""
