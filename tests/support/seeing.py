"""Tiny random models that see images, and two oracles for them: mlx-vlm's own model, and transformers'."""

import copy
import functools
import importlib
import json
import os
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map

from tests.support import tiny

REAL_MODELS = ("HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM-500M-Instruct")
FAMILIES = ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]

SPECIALS = ["<image>", "<fake_token_around_image>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<video>"]
IMAGE, _, PAD, START, STOP, VIDEO = range(tiny.EXTRA, tiny.EXTRA + len(SPECIALS))
WIDTH = VIDEO + 1

_TEXT = {"vocab_size": WIDTH, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-6}
_TEXT |= {"rope_theta": 100.0, "max_position_embeddings": 4096, "tie_word_embeddings": False}
_QWEN = {"image_token_id": PAD, "video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": STOP}
_TOWER = {"depth": 3, "hidden_size": 64, "intermediate_size": 96, "out_hidden_size": 64, "num_heads": 4}
_TOWER |= {"patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2}
_QWEN3_TOWER = _TOWER | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
_QWEN3_TEXT = _TEXT | {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "decoder_sparse_step": 1}
_EXPERTS |= {"mlp_only_layers": [], "norm_topk_prob": True}
_SIGLIP = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_CONFIGS = {
    "idefics3": {
        "text_config": _TEXT | {"model_type": "llama", "pad_token_id": 0},
        "vision_config": _SIGLIP | {"model_type": "idefics3", "patch_size": 4, "image_size": 32},
        "scale_factor": 2,
        "image_token_id": IMAGE,
        "pad_token_id": 0,
    },
    "qwen2_5_vl": _QWEN
    | _TEXT
    | {
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
        "vision_config": _TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": _QWEN | {"text_config": _QWEN3_TEXT | {"model_type": "qwen3_vl_text"}, "vision_config": _QWEN3_TOWER},
    "qwen3_vl_moe": _QWEN
    | {"text_config": _QWEN3_TEXT | _EXPERTS | {"model_type": "qwen3_vl_moe_text"}, "vision_config": _QWEN3_TOWER},
}
"""In the shapes that the families' published configs have."""

_COLOURS = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}
TILES = _COLOURS | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
WHOLE = _COLOURS | {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2}
WHOLE |= {"size": {"shortest_edge": 256, "longest_edge": 16_384}}


def template(placeholder):
    return (
        "{% for m in messages %}<turn>{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.text if part.type == 'text' else '" + placeholder + "' }}{% endfor %}"
        "{% endif %}<end>{% endfor %}<turn>>"
    )


def real_model():
    return tiny.real_model(REAL_MODELS)


@functools.cache
def mlx_vlm(name):
    """One of its modules. Importing it changes the environment and transformers, so that is undone."""
    from transformers import AutoProcessor

    with (
        mock.patch.dict(os.environ),
        mock.patch.object(AutoProcessor, "from_pretrained", vars(AutoProcessor)["from_pretrained"]),
    ):
        return importlib.import_module(f"mlx_vlm.{name}")


def config(family):
    return copy.deepcopy(_CONFIGS[family]) | {"model_type": family}


def mlx_vlm_model(family):
    """Its weights are large enough for a wrong position or a lost feature to show in the logits."""
    module, settings = mlx_vlm(f"models.{family}"), config(family)
    settings["vision_config"].setdefault("model_type", family)
    own = mlx_vlm("utils").update_module_configs(
        module.ModelConfig.from_dict(settings), module, settings, ["text", "vision"]
    )
    mx.random.seed(3)
    model = module.Model(own)
    model.update(tree_map(lambda w: w * 1.5 if w.ndim > 1 else w + mx.random.normal(w.shape) / 8, model.parameters()))
    model.eval()
    return model


def save(folder, family, *, chat_template=None):
    """As mlx-vlm's converter would."""
    _save_all_but_weights(folder, config(family), chat_template)
    weights = dict(tree_flatten(mlx_vlm_model(family).parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return folder


def save_with_transformers(folder, family):
    """Gives the model that it saved."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    settings = config("idefics3" if family == "smolvlm" else family) | {"model_type": family}
    settings["vision_config"].pop("model_type", None)
    torch.manual_seed(3)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**settings)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(weight + torch.randn_like(weight) / 8)
    _save_all_but_weights(folder, settings, None)
    model.generation_config.eos_token_id = tiny.END
    model.save_pretrained(folder)
    return model


def _save_all_but_weights(folder, settings, chat_template):
    is_qwen = settings["model_type"].startswith("qwen")
    own = template("<|vision_start|><|image_pad|><|vision_end|>" if is_qwen else "<image>")
    tiny.save(folder, settings=settings, template=chat_template or own, special=SPECIALS)
    (folder / "preprocessor_config.json").write_text(json.dumps(WHOLE if is_qwen else TILES))


def inputs(folder, family, parts):
    """The model's inputs for a user's message of texts and images, by the libraries' own processors."""
    from transformers import AutoTokenizer
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    images = [part for part in parts if not isinstance(part, str)]
    if not images:
        made, written = {}, iter(())
    elif family.startswith("qwen"):
        made = dict(mlx_vlm("models.qwen3_vl.processing_qwen3_vl").Qwen3VLImageProcessor(**WHOLE)(images))
        written = (f"<|vision_start|>{'<|image_pad|>' * (g.prod() // 4)}<|vision_end|>" for g in made["image_grid_thw"])
    else:
        made = dict(Idefics3ImageProcessorPil(**TILES)([images], return_row_col_info=True))
        write = mlx_vlm("models.idefics3.processing_idefics3").get_image_prompt_string
        grids = zip(made.pop("rows")[0], made.pop("cols")[0], strict=True)
        written = (write(*grid, 16, "<fake_token_around_image>", "<image>", "<global-img>") for grid in grids)
    text = "".join(part if isinstance(part, str) else next(written) for part in parts)
    tokens = AutoTokenizer.from_pretrained(folder).encode(f"<turn>user:{text}<end><turn>>")
    return tokens, {name: np.array(array) for name, array in made.items()}


def message(parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


def answer(result):
    """Its tokens and their log-probabilities, which differ for any two pictures."""
    return [(entry.token, entry.logprob) for entry in result.logprobs]


def same(ours, theirs):
    return [token for token, _ in ours] == [token for token, _ in theirs] and np.allclose(ours, theirs, atol=2e-3)
