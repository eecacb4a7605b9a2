"""The vision tower, which turns a tile's pixels into the embeddings of its placeholder tokens.

towers.py has each family's parts, which come from mlx-vlm. encoder.py runs them a piece at a time, between the steps
of other sequences. inputs.py brings the result into a sequence's chunks of prompt.
"""
