"""Runs any mlx-lm model on MLX, as a Mac or a CUDA machine does, without changing the model.

Decoding rows have slots in one array for each layer, so they share an attention call, under a mask made from their
lengths. Rewinding a row changes a number. Slots, lengths and draft widths are rounded up to buckets, and rows of very
different lengths go in separate groups. Padding may use only memory that the rows leave free. Chunks of prompt attend
row by row. Moving a row into or out of a slot copies that row, and blocks.

At load, a probe compares batched logits with lone ones. A model that fails it, such as Gemma 2, attends row by row, and
one such as GPT-2 runs a row at a time. By MLX 0.32's source, Metal fuses this masked attention for the usual head
sizes, and CUDA doesn't for a single query.
"""
