"""A tokenizer that a child has read. The oracle is the same tokenizer, read here by mlx-lm and transformers."""

import json

import psutil
import pytest
import tokenizers
from mlx_lm.utils import load_tokenizer
from transformers import PreTrainedTokenizerFast

from maskloop import ModelError, limits
from maskloop.engine.model import files, loading, reading
from maskloop.engine.model.tokenizer import Tokenizer
from tests.support import tiny

TEXT = "  Cafe\u0301 1234567, isn't\r\n\tit \U0001f600<eos> <|im_end|>"
TOOL = {"type": "function", "function": {"name": "f", "description": "<é>", "parameters": {"type": "object"}}}
CHAT = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "A", "reasoning": "R", "tool_calls": None}]
SHOWS_ALL = "{{ eos_token }}{{ bos_token }}{{ enable_thinking }}{{ tools | tojson }}{{ messages }}"


@pytest.fixture(autouse=True)
def without_loader(monkeypatch):
    """The tests have imported transformers' loader, and a program that has done so starts no child."""
    monkeypatch.setattr(reading, "_LOADER", "not imported")


def saved(folder, settings=None, **options):
    file = tiny.save(folder, **options) / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | (settings or {})))
    return folder


def with_unigram(folder):
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram([("<eos>", 0.0), ("a", -0.1), ("\u2581", -0.7)], 0))
    inner.decoder = tokenizers.decoders.Metaspace()
    PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>").save_pretrained(tiny.save(folder))
    return folder


def with_a_shared_id(folder):
    file = tiny.save(folder) / "tokenizer.json"
    content = json.loads(file.read_text())
    content["model"]["vocab"]["twin"] = 97
    file.write_text(json.dumps(content))
    return folder


def read(folder):
    with reading.reading(folder, [tiny.END]) as result:
        return result()


def behaviour(inner):
    tokenizer = Tokenizer(inner, max(inner.get_vocab().values()) + 1)
    settings = [{}, {"enable_thinking": False, "add_generation_prompt": True}, {"tools": [TOOL]}]
    chats = [inner.apply_chat_template(CHAT, tokenize=False, **each) for each in settings if inner.has_chat_template]
    tokens = tokenizer.encode_raw(TEXT), tokenizer.encode_raw(f"{inner.bos_token}x"), tokenizer.encode_exact(TEXT)
    return json.loads(inner.backend_tokenizer.to_str()), tokenizer.vocabulary, tokenizer.dialect, chats, tokens


COPIED = {
    "a trained model": lambda _: files.locate(tiny.real_model()),
    "a class that rebuilds the pipeline": lambda at: saved(at, {"tokenizer_class": "Qwen2Tokenizer"}),
    "SentencePiece with a first token": lambda at: saved(
        at, {"tokenizer_class": "LlamaTokenizer", "bos_token": "<turn>", "add_bos_token": True}, sentencepiece=True
    ),
    "thinking, and named templates": lambda at: saved(
        at, template={"default": SHOWS_ALL, "tool_use": f"Tools {SHOWS_ALL}"}, added=["<think>", "</think>"]
    ),
    "no template": lambda at: saved(at, template=None),
}
NOT_COPIED = {
    "a template in Python": lambda at: saved(at, {"chat_template_type": "deepseek_v32"}),
    "Unigram": with_unigram,
    "pieces that share an id": with_a_shared_id,
}


@pytest.mark.parametrize("kind", COPIED)
def test_a_copy_gives_the_tokens_and_chats_of_the_original(tmp_path, kind):
    copied = read(folder := COPIED[kind](tmp_path))
    assert type(copied) is reading.CopiedTokenizer
    assert behaviour(copied) == behaviour(load_tokenizer(folder, eos_token_ids=[tiny.END]))


@pytest.mark.parametrize("kind", NOT_COPIED)
def test_what_a_copy_could_get_wrong_is_read_in_the_program(tmp_path, kind):
    folder = NOT_COPIED[kind](tmp_path)
    assert type(read(folder)) is type(load_tokenizer(folder))


def test_a_damaged_tokenizer_is_reported_by_its_file(tmp_path):
    (tiny.save(tmp_path) / "tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match=r"the tokenizer of .*tokenizer\.json is not valid JSON"):
        loading.load_tokenizer(str(tmp_path))


def test_the_warnings_of_transformers_reach_the_programs_log(folder, monkeypatch):
    warn = "import logging, maskloop.engine.model.reading as r; real = r._read; "
    warn += "r._read = lambda *given: logging.getLogger('transformers.probe').error('odd %s', 7) or real(*given); "
    monkeypatch.setattr(reading, "_BOOT", reading._BOOT.replace("from maskloop", f"{warn}from maskloop"))
    heard = []
    monkeypatch.setattr(reading.logging.getLogger("transformers.probe"), "handle", heard.append)
    read(folder)
    assert [record.getMessage() for record in heard] == ["odd 7"]


@pytest.mark.parametrize(
    "child", ["import signal; signal.pause()", "import os; os.abort()", "print('{}'); print('{\"version\":')"]
)
def test_a_child_that_hangs_crashes_or_is_cut_short_is_ended_and_done_without(folder, monkeypatch, child):
    monkeypatch.setattr(reading, "_BOOT", f"import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {child}")
    monkeypatch.setattr(limits, "TOKENIZER_SECONDS", 0 if "pause" in child else 60)
    before = set(psutil.Process().children())
    assert read(folder).eos_token_ids == {tiny.EOS, tiny.END}
    assert set(psutil.Process().children()) <= before


def test_a_program_that_can_start_no_child_reads_the_tokenizer_itself(folder, monkeypatch):
    monkeypatch.setattr(reading.sys, "executable", str(folder / "absent"))
    assert read(folder).eos_token_ids == {tiny.EOS, tiny.END}
