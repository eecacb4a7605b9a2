"""What the figures in docs/benchmarks.md are measured with."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
