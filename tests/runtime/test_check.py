"""`maskloop.check`, and masks over a real vocabulary.

cases.jsonl holds constraints that have gone wrong in other servers. Its texts are model-labelled.
"""

import json
import random
from pathlib import Path

import pydantic
import pytest

import maskloop
from maskloop import Choice, ConstraintError, Gbnf, JsonSchema, ModelError, Regex, limits
from maskloop.engine.model.loading import load_tokenizer
from maskloop.grammar.compile.compiler import Compiler
from maskloop.grammar.spec.constraint import resolve
from tests.support import generated, tiny
from tests.support.masks import open_tokens

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text().splitlines()]
KINDS = {
    "json_schema": lambda schema: JsonSchema(schema, extra_keys=True, whitespace="flexible"),
    "regex": Regex,
    "gbnf": Gbnf,
    "choice": Choice,
}


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_a_known_trap_comes_out_right_through_real_token_masks(case):
    constraint = KINDS[case["kind"]](case["constraint"])
    if case["id"] == "key-order-kept":  # With extra keys as well, required keys may come in any order.
        constraint = JsonSchema(case["constraint"], whitespace="flexible")
    if case["invalid"]:
        with pytest.raises(ConstraintError):
            maskloop.check(constraint, tiny.real_model())
        return
    report, texts = maskloop.check(constraint, tiny.real_model()), case["accept"] + case["reject"]
    assert list(filter(report.accepts, texts)) == case["accept"]
    assert list(filter(report.allows, texts)) == (texts if case["id"] == "unique-items" else case["accept"])


def test_a_mask_holds_just_the_tokens_that_the_parser_takes():
    """xgrammar fills masks by shortcuts and from caches that grammars share. Its parser has neither."""
    vocabulary = load_tokenizer(tiny.real_model()).vocabulary
    compiler, rng = Compiler(vocabulary), random.Random(0)
    marked = [t for t, piece in enumerate(vocabulary.tokens) if set(piece) & set(b'"\\,:]}')]
    schemas = [{"type": "array", "items": {"type": "string", "minLength": 3, "maxLength": n}} for n in (5, 40)]
    for schema in schemas + [generated.schema(rng) for _ in range(25)]:
        try:
            matcher = compiler.compile(resolve(KINDS["json_schema"](schema)).spec).matcher()
        except ConstraintError:
            continue
        for _ in range(12):
            allowed = set(open_tokens(matcher).tolist()) - vocabulary.stop_ids
            for token in [*marked, *rng.sample(range(17, len(vocabulary.tokens)), 300)]:
                taken = matcher.accept(token)
                matcher.rollback(taken)
                assert taken == (token in allowed), (schema, matcher.tokens, token)
            if not allowed:
                break
            matcher.accept(rng.choice(sorted((rng.random() < 0.6 and allowed.intersection(marked)) or allowed)))


def test_a_report_tells_masks_from_the_final_check():
    report = maskloop.check({"type": "array", "items": {"type": "integer"}, "uniqueItems": True})
    assert [(rule.pointer, rule.keyword) for rule in report.checked_after] == [("/uniqueItems", "uniqueItems")]
    assert [rule.pointer for rule in report.enforced] == ["/type", "/items", "/items/type"]
    texts = ["[1, 2]", "[1, 1]", "[1", '["a"]', "\ud800"]
    assert [report.allows(text) for text in texts] == [True, True, False, False, False]
    assert [report.accepts(text) for text in texts] == [True, False, False, False, False]
    assert report.compile_seconds > 0


def test_pydantic_is_part_of_the_final_check():
    report = maskloop.check(pydantic.PastDate)
    assert [report.allows('"9000-01-01"'), report.accepts('"9000-01-01"')] == [True, False]


def test_a_model_needs_no_weights_and_its_special_names_stay_text(tmp_path):
    folder = tiny.save(tmp_path)
    (folder / "model.safetensors").unlink()
    report = maskloop.check(Regex("<eos> ab"), folder)
    assert [report.allows(text) for text in ("<eos> ab", " ab", "\ud800")] == [True, False, False]
    with pytest.raises(ModelError):
        maskloop.check(Regex("a"), tmp_path / "no" / "model")


def test_a_slow_compile_is_a_warning_and_then_a_refusal(monkeypatch):
    monkeypatch.setattr(limits, "SLOW_COMPILE_SECONDS", 0)
    assert "to give a first mask" in maskloop.check(Regex("a")).warnings[0]
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 0.001)
    with pytest.raises(ConstraintError, match=r"took over 0\.001 s"):
        maskloop.check({"enum": list(range(100_000))})
