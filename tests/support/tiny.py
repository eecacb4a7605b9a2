"""Real mlx-lm models and real tokenizers, small enough to build on the spot."""

import functools
import importlib
import json
import warnings

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from maskloop import ModelError
from maskloop.engine.model import files

REAL_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]

WORDS = ["ab", "cd", " yes", "EN", "D!", "xEN", "tr", "ue", "  ", '"}']
SPECIALS = ["<eos>", "<end>", "<turn>"]
EOS, END, TURN = range(256 + len(WORDS), 256 + len(WORDS) + 3)
EXTRA = TURN + 1
WIDTH = 288
"""Wider than the tokenizer, whose ids end at TURN."""

TEMPLATE = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<end>{% endfor %}<turn>>"

_COMMON = {
    "vocab_size": WIDTH,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}
ARCHITECTURES = {
    "llama": {
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 4.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 8, "sliding_window_pattern": 2},
    "qwen3_5": {
        "full_attention_interval": 2,
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 3,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "mixtral": {"num_local_experts": 4},
    "gpt2": {"n_ctx": 512, "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 512, "layer_norm_epsilon": 1e-5},
}

_LATENT = {"kv_lora_rank": 24, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
_LATENT |= {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_MAMBA = {"conv_kernel": 4, "use_bias": False, "use_conv_bias": True, "layer_norm_epsilon": 1e-5, "n_groups": 2}
OTHER_CACHES = {
    "gemma2": {"sliding_window": 8},
    "gemma4_text": {
        "num_hidden_layers": 6,
        "num_kv_shared_layers": 2,
        "sliding_window": 8,
        "sliding_window_pattern": 2,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": WIDTH,
        "use_double_wide_mlp": True,
    },
    "cohere2": {"sliding_window": 8, "sliding_window_pattern": 2, "tie_word_embeddings": True},
    "deepseek_v2": _LATENT | {"num_key_value_heads": 4, "rope_scaling": {"type": "yarn", "factor": 2}},
    "deepseek_v3": _LATENT,
    "mamba": _MAMBA | {"state_size": 16, "time_step_rank": "auto"},
    # Metal's kernel for Mamba 2 deals the state out to 32 threads, and drops what is left over.
    "mamba2": _MAMBA | {"num_heads": 8, "state_size": 32, "time_step_limit": [0.0, 100.0], "time_step_rank": "auto"},
    "nemotron_h": _MAMBA
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 32, "hybrid_override_pattern": "M-*-"}
    | {"num_hidden_layers": 4, "attention_bias": False, "mamba_proj_bias": False, "mlp_bias": False},
    "lfm2": {"norm_eps": 1e-5, "conv_bias": False, "conv_L_cache": 3, "block_dim": 64, "full_attn_idxs": [1]}
    | {"block_multiple_of": 4, "block_ffn_dim_multiplier": 1, "block_auto_adjust_ff_dim": False}
    | {"tie_word_embeddings": True},
}
"""More kinds of cache, for the tests of sizing and of the backends."""

_GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.6,
    "residual_multiplier": 0.3,
    "logits_scaling": 4.0,
}
_GRANITE |= {"attention_bias": False, "mlp_bias": False}
_EXPERTS = {"num_local_experts": 5, "num_experts": 5, "num_experts_per_tok": 2}
OTHER_FAMILIES = {
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS,
    "granitemoehybrid": _GRANITE | {"layer_types": ["attention"] * 2, "tie_word_embeddings": True},
    "phi": {"partial_rotary_factor": 0.5},
    "phi3": {},
    "qwen3_moe": _EXPERTS
    | {"decoder_sparse_step": 1, "mlp_only_layers": [0], "moe_intermediate_size": 64, "norm_topk_prob": False},
}
"""The rest of the families that the CPU decoder runs."""


@functools.cache
def real_model(names=tuple(REAL_MODELS)):
    """The first that downloads. A warning names it in the run's summary, and with none the test fails."""
    faults = []
    for name in names:
        try:
            files.locate(name)
        except ModelError as error:
            faults.append(str(error))
        else:
            warnings.warn(f"the tests of a trained model use {name}", stacklevel=1)
            return name
    raise AssertionError(f"no trained model could be downloaded: {faults}")


def token(piece):
    """The id of a word or of a single byte, the same in both tokenizers."""
    if piece in WORDS:
        return 256 + WORDS.index(piece)
    (byte,) = piece if isinstance(piece, bytes) else piece.encode()
    return byte


def config(architecture, **changes):
    own = (ARCHITECTURES | OTHER_CACHES | OTHER_FAMILIES).get(architecture, {})
    settings = _COMMON | own | {"model_type": architecture} | changes
    if architecture == "gpt2":
        del settings["num_key_value_heads"]
    return settings


def model(architecture, **changes):
    """The same random weights on every call."""
    module = importlib.import_module(f"mlx_lm.models.{architecture}")
    mx.random.seed(7)
    built = module.Model(module.ModelArgs.from_dict(config(architecture, **changes)))
    built.eval()
    mx.eval(built.parameters())
    return built


def solo_logits(network, tokens):
    """The oracle: one ordinary call of an untouched model. `[len(tokens), vocab]`."""
    return np.array(network(mx.array([tokens]), cache=make_prompt_cache(network))[0].astype(mx.float32))


def errors(ours, theirs):
    """Each row's distance from the right one, as a share of that one's length."""
    ours, theirs = np.array(ours, np.float64), np.array(theirs, np.float64)
    return np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)


def save(folder, network=None, settings=None, *, sentencepiece=False, template=TEMPLATE, added=(), special=()):
    """A model folder. The config names END as the end of an answer, and the tokenizer names EOS.

    `added` and then `special` are more tokens, with the ids from EXTRA on.
    """
    folder.mkdir(exist_ok=True)
    network = network or model("llama")
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(network.parameters())))
    (folder / "config.json").write_text(json.dumps((settings or config("llama")) | {"eos_token_id": [END, 9999]}))
    inner = _sentencepiece() if sentencepiece else _byte_level()
    inner.add_special_tokens(SPECIALS)
    inner.add_tokens(list(added))
    inner.add_special_tokens(list(special))
    PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>", chat_template=template).save_pretrained(folder)
    return folder


def save_scripted(folder, script, *, logits=None, after=None, **options):
    """A real Llama whose logits depend only on the last token.

    After ">" it prefers the tokens of `script` in turn, and then EOS. `logits` are added at every position.
    `after` has more logits, by the last token and the next.
    """
    table = np.zeros((WIDTH, WIDTH), np.float32)
    chain = [token(">"), *(step if isinstance(step, int) else token(step) for step in script)]
    assert len(set(chain)) == len(chain), "a token can have only one successor"
    if script:
        table[chain, [*chain[1:], EOS]] = 20
    for pair, logit in (after or {}).items():
        table[pair] = logit
    for favoured, logit in (logits or {}).items():
        table[:, favoured] += logit
    changes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "rms_norm_eps": 1e-12}
    network = model("llama", **changes)
    network.model.embed_tokens.weight = mx.eye(WIDTH)
    for projection in (network.layers[0].self_attn.o_proj, network.layers[0].mlp.down_proj):
        projection.weight = mx.zeros_like(projection.weight)
    network.lm_head.weight = mx.array(table.T / WIDTH**0.5)
    return save(folder, network, config("llama", **changes), **options)


def _byte_level():
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    moved = iter(character for character in alphabet if ord(character) > 255)
    pieces = [chr(byte) if chr(byte) in alphabet else next(moved) for byte in range(256)]
    pieces += [split.pre_tokenize_str(word)[0][0] for word in WORDS]
    inner = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    inner.pre_tokenizer, inner.decoder = split, decoders.ByteLevel()
    return inner


def _sentencepiece():
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + [word.replace(" ", "\u2581") for word in WORDS]
    inner = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    inner.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return inner
