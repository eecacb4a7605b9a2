"""The tuned path for Linux CPUs, where MLX has one thread and the reference BLAS.

The threaded C kernel in native/ is compiled once for each instruction set: SSE2, AVX2, AVX-VNNI, AVX-512 with and
without VNNI, NEON, `sdot` and `i8mm`. Each sum has a fixed order, so a position's logits are the same to the bit in any
batch.

The *decoder* runs a whole pass in one call, over a cache of copy-on-write blocks. Models outside its families, and
those with an adapter, keep mlx-lm's code and run only their costly *layers* on the kernel. On both paths a mixture's
rows are sorted by expert. To add a family to the decoder, say in `family` where its parts are.

    weights             their inputs
    floats              stay in float32; on AMD with AVX-512, those of bfloat16 weights are rounded to bfloat16, which
                        doubles the speed
    quantised           become 8-bit integers, with a scale for each position and each 32 or 64
    a vision tower's    on x86, become 16-bit integers, as those weights do
    keys and values     are 16-bit integers, as the cache's own are

`quantize` rotates each 64 weights, and their inputs, by a Hadamard transform, which spreads outliers. At 4 bits it
first runs 64 tokens through each layer, to find the large inputs whose weights must be spared.
"""
