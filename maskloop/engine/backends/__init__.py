"""The two ways to run a model's pass: on MLX, and on our own CPU kernel."""
