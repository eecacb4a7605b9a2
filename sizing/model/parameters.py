"""How many parameters a model has, from its config alone. Norms and biases are too few to count."""

from dataclasses import dataclass

from maskloop.sizing.model.config import Config
from maskloop.sizing.model.layers import Kind, kinds, mixers

_UNGATED = {"gpt2", "gpt_bigcode", "gpt_neox", "gptj", "phi", "starcoder2", "nemotron", "nemotron_h", "nanochat"}
_UNGATED |= {"apertus", "falcon", "rwkv7"}
"""Their feed-forward layers have two matrices, not three."""
_TIED = ("gemma", "gpt2", "gpt_bigcode", "cohere", "lfm2", "mamba", "starcoder2", "recurrent_gemma", "openelm")
"""Unless their configs say otherwise, these use their embedding as their output head."""
_SHARED_WIDTHS = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
_SHARED_COUNTS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")


@dataclass(frozen=True)
class Parameters:
    embeddings: int = 0
    """The output head included."""
    layers: int = 0
    experts: int = 0
    """Every routed one, since any token may need it."""


def parameters(config: Config) -> Parameters:
    width, vocabulary, layers = config.number("width"), config.number("vocab_size"), mixers(config)
    dense = sum(mixer.parameters for layer in layers for mixer in layer)
    if not dense:
        return Parameters()
    tied = config.get("tie_word_embeddings")
    embeddings = vocabulary * width * (1 if tied or (tied is None and config.family.startswith(_TIED)) else 2)
    dense += len(layers) * config.number("hidden_size_per_layer_input") * (vocabulary + 3 * width)
    matrices = 2 if config.family in _UNGATED else 3
    inner = [_inner_widths(config, kind, layer) for layer, kind in enumerate(kinds(config))]
    own, routed = (matrices * width * sum(widths) for widths in zip(*inner, strict=True))
    return Parameters(embeddings, dense + own, routed)


def _inner_widths(config: Config, kind: Kind, layer: int) -> tuple[int, int]:
    """Of the layer's own feed-forward, and of all its routed experts together."""
    inner = config.number("inner", layer) or 4 * config.number("width")
    if config.family in ("mamba", "mamba2") or (config.family == "nemotron_h" and kind not in ("mlp", "moe")):
        return 0, 0
    if config.family in ("qwen", "recurrent_gemma"):
        inner //= 2
    if config.get("block_auto_adjust_ff_dim"):
        inner = 2 * inner // 3
    if config.get("use_double_wide_mlp") and layer >= config.number("layers") - config.number("num_kv_shared_layers"):
        inner *= 2
    experts = config.number("experts", layer)
    first = config.number("first_k_dense_replace") or config.number("num_dense_layers")
    period = config.number("expert_layer_period") or config.number("interleave_moe_layer_step") or 1
    if experts < 2 or kind == "mlp" or layer < first or (layer + 1) % period:
        return config.number("intermediate_size_mlp") or config.number("shared_intermediate_size") or inner, 0
    each = config.number("expert_inner", layer) or inner
    shared = next(filter(None, map(config.number, _SHARED_WIDTHS)), 0)
    shared = shared or each * next(filter(None, map(config.number, _SHARED_COUNTS)), 0)
    return shared or (inner if config.family in ("gemma4", "llama4_text") else 0), each * experts
