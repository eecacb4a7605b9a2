"""Who runs, who waits and what is kept. Nothing here does I/O, so it is tested without a model or a loop."""
