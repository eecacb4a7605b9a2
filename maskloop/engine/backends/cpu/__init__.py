"""The tuned path for Linux CPUs, where MLX has one thread and the reference BLAS."""
