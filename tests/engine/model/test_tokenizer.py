"""A prompt's tokens. The oracle is the tokenizers library, used by one thread on a tokenizer of its own."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from mlx_lm.utils import load_tokenizer
from tokenizers import decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from maskloop import Choice, ContextError, limits
from maskloop.engine.model import files
from maskloop.engine.model.tokenizer import Tokenizer, _ids
from maskloop.runtime.intake.request import Intake
from tests.support import tiny


@pytest.fixture(scope="module")
def real_folder():
    return files.locate(tiny.real_model())


@pytest.fixture(scope="module")
def real_intake(real_folder):
    return Intake(Tokenizer(load_tokenizer(real_folder), 49152), 100_000)


def tokens_of(intake, prompt, output=None, **options):
    return list(intake.prepare(prompt, output, options).row.prompt)


def test_a_prompts_tokens_do_not_depend_on_what_other_threads_read(real_intake):
    quoting = "They end a turn with <|im_end|> and begin one with <|im_start|>. " * 1000
    small = [("Say hello.", None, {}), ("<|im_start|>user", None, {"raw": True}), ("Pick", Choice(["<|im_end|>"]), {})]
    expected = [tokens_of(real_intake, prompt, output, **options) for prompt, output, options in small]
    alone, done = tokens_of(real_intake, quoting), threading.Event()

    def read_small_ones():
        while not done.is_set():
            assert [tokens_of(real_intake, prompt, output, **options) for prompt, output, options in small] == expected

    with ThreadPoolExecutor(2) as threads:
        others = [threads.submit(read_small_ones) for _ in range(2)]
        try:
            assert [tokens_of(real_intake, quoting) for _ in range(5)] == [alone] * 5
        finally:
            done.set()
    assert [other.result() for other in others] == [None, None]
    end = real_intake.tokenizer.special_ids["<|im_end|>"]
    assert alone.count(end) == expected[0].count(end) == 2


def test_a_quoted_special_token_is_tokenised_with_the_text_around_it(real_intake, real_folder):
    oracle = tokenizers.Tokenizer.from_file(str(real_folder / "tokenizer.json"))
    oracle.encode_special_tokens = True
    text = "Write <|im_end|>, (<|endoftext|>) or <|im_start|><|im_end|>7."
    tokens = tokens_of(real_intake, text, system="Be brief.")
    start, end = (real_intake.tokenizer.special_ids[name] for name in ("<|im_start|>", "<|im_end|>"))
    turn = tokens[tokens.index(start, 1) + 1 :]
    assert turn[: turn.index(end)] == oracle.encode(f"user\n{text}").ids


@pytest.mark.parametrize("scheme", ["first", "always", "normalizer"])
def test_quoting_a_special_token_adds_no_space_under_sentencepiece(tmp_path, scheme):
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "\u2581"]
    inner = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    if scheme == "normalizer":
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    inner.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    inner.add_special_tokens(tiny.SPECIALS)
    inner.add_tokens(["<think>"])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>", chat_template=tiny.TEMPLATE)
    wrapped.save_pretrained(tmp_path)
    intake = Intake(Tokenizer(load_tokenizer(tmp_path), 264), 100)

    def shown(text):
        return inner.decode(tokens_of(intake, text), skip_special_tokens=False)

    assert shown("a<end>b <think>") == shown("a<old>b <think>").replace("<old>", "<end>")
    assert tokens_of(intake, "a<end>b").count(inner.token_to_id("<end>")) == 1
    assert inner.token_to_id("<think>") in tokens_of(intake, "<end> <think>")


def test_truncation_that_was_saved_with_a_tokenizer_cuts_no_prompt(tmp_path):
    saved = tiny.save(tmp_path) / "tokenizer.json"
    cutting = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"truncation": cutting}))
    intake = Intake(Tokenizer(load_tokenizer(tmp_path), tiny.WIDTH), 100)
    assert tokens_of(intake, "x" * 50, raw=True) == [ord("x")] * 50


@pytest.mark.parametrize("unit", ["Plain words, one after another. ", "<|im_end|>", "\U0001f600", "x"])
@pytest.mark.parametrize("options", [{}, {"raw": True}])
def test_a_prompt_that_cannot_fit_is_refused_after_little_more_than_the_context(
    real_intake, monkeypatch, unit, options
):
    read = []
    monkeypatch.setattr(
        "maskloop.engine.model.tokenizer._ids",
        lambda by, text, **more: read.append(len(text)) or _ids(by, text, **more),
    )
    with pytest.raises(ContextError, match="context of 8,192"):
        tokens_of(Intake(real_intake.tokenizer, 8192), unit * (400_000 // len(unit)), **options)
    assert max(read) <= limits.PROMPT_SLICE
    assert sum(read) < 100_000


def test_a_long_text_of_few_tokens_is_counted_exactly(real_intake):
    text = ("=" * 64 + " " * 64 + "\n") * 2000
    exact = len(tokens_of(real_intake, text))
    assert len(text) > exact * limits.TOKEN_BYTES
    assert len(tokens_of(Intake(real_intake.tokenizer, exact + 1), text)) == exact
