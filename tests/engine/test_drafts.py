"""Where guesses come from, how many are drafted, and that the answers stay the same."""

import asyncio
import random
import re
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskloop
from maskloop import Gbnf, Regex, limits
from maskloop.engine import drafts
from maskloop.engine.drafts import Drafter, DraftRecord, StepLoad, StepTime
from maskloop.grammar.compile.compiler import Compiler
from maskloop.grammar.match import guessing
from maskloop.grammar.protocol import BYTES, DraftPlan, Guess, Position, Vocabulary
from maskloop.grammar.spec.constraint import resolve
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("shared_workers")

SURE = (1.0,) * len(guessing.PRIORS)
MERGES = [b"Lo", b"on", b"don", b"Lon", b" Lon", b"nd", b'":', b' "', b"ci", b"ty", b"city", b'{"', b"Lond", b'",']
WORDY = Vocabulary([*BYTES.tokens, *MERGES], BYTES.stop_ids)


@pytest.fixture
def eager(monkeypatch):
    """Every guess is drafted, and none is late."""
    monkeypatch.setattr(drafts, "_MARGIN", 0)
    monkeypatch.setattr(drafts, "_LEAST_IN_COMPANY", 0)
    monkeypatch.setattr(limits, "MASK_LEAD_SECONDS", 60)


def draft(output, seen=b"", answer=b"", rates=SURE, least=0.0, most=30):
    matcher = Compiler(WORDY).compile(resolve(output).spec).matcher()
    assert all(map(matcher.accept, answer))
    with mock.patch.object(limits, "DRAFT_SECONDS", 60):  # One garbage collection can outlast the real limit.
        reply = matcher.ahead(DraftPlan(seen + answer, rates, least, most))
    assert matcher.tokens == list(answer)
    pieces = [WORDY.tokens[guess.token] for guess in reply.guesses if guess.drafted]
    assert len(reply.positions) == len(pieces) + 1
    return pieces


def test_forced_text_is_spelt_by_the_order_of_merges():
    schema = {"type": "object", "properties": {"city": {"const": "London"}}, "required": ["city"]}
    assert b"|".join(draft(schema)) == b'{"|city|":| "|Lon|don|"|}'


def test_copied_and_forced_text_chain_whatever_tokens_the_source_had():
    pattern = Regex(r"[A-Za-z]{6}, \d{4}!")
    assert b"".join(draft(pattern, b"to London, 1851 or Lisbon", b"Lo")) == b"ndon, 1851!"


def test_the_longest_match_wins_unless_the_grammar_forbids_what_follows_it():
    seen = b"-key=12 ey=ab y=34 -"
    assert draft(Regex(r"key=[0-9a-z]{2}"), seen, b"key=") == [b"1", b"2"]
    assert draft(Regex(r"key=[a-z]{2}"), seen, b"key=") == [b"a", b"b"]
    assert draft(Regex(r"key=[A-Z]{2}"), seen, b"key=") == []


@pytest.mark.parametrize(("source", "value"), [(b"Rome. Then", b"Rome"), (b"R 2.5\nNext", b"R 2.5")])
def test_a_value_that_is_copied_from_prose_is_closed_at_the_end_of_its_sentence(source, value):
    schema = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"const": 1}}, "required": ["a", "b"]}
    assert b"".join(draft(schema, b"in " + source, b'{"a": "R')) == value[1:] + b'", "b": 1}'
    assert b"".join(draft(Regex(r"[\s\S]{10}"), b"in " + source, b"R")) == source[1:]


def test_a_draft_ends_where_the_chance_of_reaching_it_is_too_low_or_at_its_limit():
    assert len(draft(Regex("1{20}"), rates=(0.5,) * len(SURE), least=0.1)) == 3
    assert len(draft(Regex("1{20}"), most=7)) == 7


@given(st.binary(max_size=40) | st.text("Lond é\n", max_size=40).map(str.encode))
def test_free_text_is_continued_as_it_went_before(piece):
    text = b"\xfe<" + piece + b">\xfd"
    plan = DraftPlan(text + text[:2], SURE, 0, 99)
    guesses = guessing.look_ahead(guessing.FreeText(), Position(None, False), plan, WORDY).guesses
    copied = b"".join(WORDY.tokens[guess.token] for guess in guesses)
    assert copied.startswith(text[2 : 2 + 20]) or text[:2] in piece


def test_free_text_is_looked_up_only_where_a_match_could_be_worth_a_draft():
    plans = [DraftPlan(text, guessing.PRIORS, 0.45, 9) for text in (b"a big cat, the cat", b"a big cat, the hat")]
    assert [guessing.may_repeat(plan) for plan in plans] == [False, False]
    assert [guessing.may_repeat(plan._replace(least=0.35)) for plan in plans] == [True, False]


@pytest.mark.parametrize(
    ("weights", "position", "logits", "row"), [(9.5, 1.4, 0.5, 0.3), (6, 0.02, 0.05, 0.1), (20, 100, 25, 1)]
)
def test_the_price_of_a_position_is_learnt_through_noise_and_stalls(weights, position, logits, row):
    def seconds(rows, positions, wanted):
        return (max(weights, position * positions) + logits * wanted + row * rows) / 1000

    time, rng = StepTime(), random.Random(0)
    for _ in range(1000):
        rows = rng.choice([1, 1, 1, 4, 16])
        wanted = rows * rng.choice([1, 3, 6])
        step = rows, wanted + rng.choice([0, 0, 0, 128]), wanted
        time.learn(*step, seconds(*step) * rng.uniform(0.8, 1.2) + (rng.random() < 0.02))
    for rows in (1, 16):
        narrow, wide = (seconds(rows, width, width) for width in (rows, rows + 1))
        assert time.price(StepLoad(rows), 1) == pytest.approx((wide - narrow) * rows / narrow, rel=0.2, abs=0.06)


def test_guesses_that_fail_stop_being_drafted_and_start_again_when_they_hold():
    drafter = Drafter(DraftRecord(), BYTES, guided=False, replays=False)

    def drafted(rows=1):
        plan = drafter.plan(b"abcdefgh abcd", 8, StepTime(), StepLoad(rows))
        reply = plan and guessing.look_ahead(guessing.FreeText(), Position(None, False), plan, BYTES)
        return [guess.drafted for guess in reply.guesses] if reply else None

    assert drafted()[0]
    assert drafted(rows=16) is None
    assert StepTime().price(StepLoad(4, prompt=30), 1) > 1.5 * StepTime().price(StepLoad(4), 1)
    for token, expected in [(1, False), (0, True)]:
        for kind in list(range(len(SURE))) * 40:
            drafter.verify(Guess(0, kind, drafted=False), token)
        assert drafted()[0] is expected


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
async def test_a_batch_gives_the_same_answers_with_drafts_on_and_off(tmp_path, path, eager, architecture):
    folder = tiny.save(tmp_path, tiny.model(architecture), tiny.config(architecture))
    record = Regex(r'\{"name": "[a-c]{6}", "code": \d{3}(, "more": true)?\}')
    few = {"logit_bias": dict.fromkeys(b"abc", 9), "max_tokens": 40}
    requests = [{"output": record}, {"output": record, "temperature": 1.5}, few, few | {"temperature": 1}]
    requests.append(few | {"temperature": 1, "stop": "cab", "frequency_penalty": 0.1})
    results = []
    for on in (False, True):
        async with maskloop.Runtime.open(folder, drafts=on) as runtime:
            asked = (runtime.generate("abcabc 123", seed=4, logprobs=0, **options) for options in requests)
            results.append(await asyncio.gather(*asked))
    for plain, drafted in zip(*results, strict=True):
        assert (drafted.text, drafted.finish_reason) == (plain.text, plain.finish_reason)
        assert [p.logprob for p in drafted.logprobs] == pytest.approx([p.logprob for p in plain.logprobs], abs=1e-3)
        assert plain.usage.forward_passes >= plain.usage.completion_tokens == drafted.usage.completion_tokens
    passes = [[result.usage.forward_passes for result in each[:4]] for each in results]
    assert all(drafted < plain for plain, drafted in zip(*passes, strict=True))


async def test_an_answer_ends_at_a_stop_in_the_middle_of_a_draft(scripted, eager):
    async with scripted(*"1234") as runtime:
        for output in (None, Regex(r"\d*")):
            for options, text, tokens in [({}, "1234", 5), ({"stop": "3"}, "12", 3)]:
                result = await runtime.generate(">123456789 >", raw=True, output=output, max_tokens=7, **options)
                assert (result.text, result.finish_reason, result.usage.completion_tokens) == (text, "stop", tokens)
                assert result.usage.forward_passes <= 2


async def test_a_draft_that_runs_away_costs_only_the_draft(scripted, eager, monkeypatch):
    monkeypatch.setattr(limits, "DRAFT_DEADLINE_SECONDS", 0.2)
    doubling = "\n".join(f"r{n} ::= r{n + 1} r{n + 1}" for n in range(40))
    grammar = Gbnf(f'root ::= "1" ("2" "3" | "x" r0)\n{doubling}\nr40 ::= "y"')
    async with scripted(*"123") as runtime:
        for _ in range(2):
            assert (await runtime.generate(">1xyy >", raw=True, output=grammar)).value == "123"


async def test_drafts_must_be_a_boolean(folder):
    with pytest.raises(maskloop.MaskloopError, match=re.escape("drafts must be True or False, not 'no'")):
        await maskloop.Runtime.open(folder, drafts="no").__aenter__()
