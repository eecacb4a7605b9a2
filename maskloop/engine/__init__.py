"""All that touches MLX. It runs on one thread, and knows nothing of asyncio."""
