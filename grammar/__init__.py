"""Constraints, from what a caller wrote to masks and the final check. No asyncio and no MLX."""
