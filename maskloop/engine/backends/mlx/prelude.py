"""Import this before mlx-lm, and before MLX computes anything."""

import os

from maskloop.process.subpackages import import_alone

# On CUDA and on the newest Apple GPUs, MLX may round float32 products to TF32's 10 bits, for some shapes only. A row's
# logits would then depend on its batch. MLX reads this variable once, at its first product.
os.environ.setdefault("MLX_ENABLE_TF32", "0")

# On CUDA, MLX keeps a graph for each sequence of kernels, and a cuDNN plan for each shape of attention. It raises
# "Cache thrashing" once either cache has missed several hundred times in all, which prompts of many lengths bring about
# in any long run. MLX reads this variable as it makes each cache.
os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")

# Without this, which mlx-lm sets too, transformers advises a program that has no torch to install it.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

# The models need only MLX. The package around them brings in torch, which costs two seconds and 200 MiB.
import_alone("mlx_lm.models")
