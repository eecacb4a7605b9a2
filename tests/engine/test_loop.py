"""The step itself: drafts, rewinds, late masks and faults."""

import random
import re
import threading
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx import nn

from maskloop import ModelError, Regex, limits
from maskloop.engine import decoding, drafts
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.engine.backends.cpu.layers import tune
from maskloop.engine.backends.mlx.forward import Head, MlxForward
from maskloop.engine.loop import Engine
from maskloop.engine.protocol import Attach, Fault, Feed, Open, Pause
from maskloop.grammar.match import guessing
from maskloop.grammar.match.matcher import LocalMatcher
from maskloop.grammar.protocol import GrammarPending, Sampling, SequenceSpec, Thought, Unconstrained
from tests.conftest import HAS_KERNEL
from tests.support import tiny

PROMPT = tuple(range(40, 52))
KEYED = {"patternProperties": {r"^\d-\d$": {}}, "additionalProperties": False, "minProperties": 1, "type": "object"}
PATTERN = Regex(r"(\d[a-f]-){6}")


@pytest.fixture
def engine_for(vocabulary, monkeypatch):
    for wait in ("MASK_LEAD_SECONDS", "MASK_GRACE_SECONDS"):  # No mask is late unless a test makes it so.
        monkeypatch.setattr(limits, wait, 60)
    return lambda architecture="llama", asynchronous=False: Engine(
        MlxForward(tiny.model(architecture), asynchronous=asynchronous), vocabulary
    )


GUESSES = []


@pytest.fixture(autouse=True)
def given_guesses(monkeypatch):
    """Rows guess what a test puts in GUESSES, as far as their masks allow, and draft all of it."""

    def guess(text, forced, likely_key, position, vocabulary):
        usable = GUESSES and GUESSES[0] not in vocabulary.stop_ids and position.allows(GUESSES[0])
        return (GUESSES.pop(0), guessing.FORCED) if usable else None

    monkeypatch.setattr(guessing, "_guess", guess)
    monkeypatch.setattr(drafts, "_MARGIN", 0)
    monkeypatch.setattr(decoding, "may_repeat", lambda plan: True)
    monkeypatch.setattr(Engine, "_ask_early", lambda *_: None)  # That is before the test has guessed.
    GUESSES.clear()


def step_with(engine, row, draft, changes=()):
    GUESSES[:] = draft
    return engine.step(changes, [Feed(row, 99, len(draft), limits.BRANCHES)])[0]


def opening(row, grammar=None, max_tokens=24, stop=(), thought=None, **sampling):
    guide = Unconstrained() if grammar is None else GrammarPending()
    spec = SequenceSpec(
        prompt=PROMPT, max_tokens=max_tokens, guide=guide, sampling=Sampling(**sampling), stop_strings=stop
    )
    spec = replace(spec, thought=thought)
    return [Open(row, spec), *([Attach(row, grammar)] if grammar else [])]


def finish(engine, row, changes=(), draft=lambda answered: ()):
    """Returns the answer's tokens and the last report."""
    while True:
        answered = len(engine.rows[row].input.tokens) - len(PROMPT) if row in engine.rows else 0
        report = step_with(engine, row, draft(answered), changes)
        changes = ()
        if isinstance(report, Fault) or report.finish:
            return engine.rows[row].input.tokens[len(PROMPT) :], report


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
@pytest.mark.parametrize("output", [None, PATTERN, Regex(r"\d{4,}")])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_drafts_right_or_wrong_never_change_the_answer(engine_for, compile_, architecture, output, asynchronous):
    engine, rng = engine_for(architecture, asynchronous), random.Random(3)
    options = {"grammar": output and compile_(output), "temperature": 1, "frequency_penalty": 0.5, "seed": 5}
    expected, plain = finish(engine, 0, opening(0, **options))

    def flawed(answered):
        guesses = [*expected, 48, 48, 48][answered : answered + 4]
        return [rng.choice([48, 97, 45]) if rng.random() < 0.25 else token for token in guesses]

    tokens, drafted = finish(engine, 1, opening(1, **options), flawed)
    assert (tokens, drafted.finish) == (expected, plain.finish)
    assert drafted.forward_passes < plain.forward_passes
    assert output or plain.forward_passes == len(expected)


def test_each_position_of_a_draft_has_its_own_mask(engine_for, compile_):
    engine = engine_for()
    engine.step(opening(0, compile_(Regex("1-2-3-4"))), [Feed(0, 99)])
    report = step_with(engine, 0, b"-2x3")
    assert (report.text, report.forward_passes) == ("-2-", 2)


def test_nothing_after_a_stop_string_in_a_draft_is_kept(engine_for, compile_):
    engine = engine_for()
    grammar, bias = compile_(Regex("1(-2(-3-4)?)?")), dict.fromkeys(b"-23", 99)
    engine.step(opening(0, grammar, stop=("-3",), logit_bias=bias), [Feed(0, 99)])
    held, last = (step_with(engine, 0, b"-2-3-4") for _ in range(2))
    assert (held.text + last.text, last.finish, last.completion_tokens, last.forward_passes) == ("-2", "stop", 5, 2)


def test_a_draft_that_the_step_has_no_room_for_is_cut(engine_for, compile_):
    engine, GUESSES[:] = engine_for(), b"1-2-3-4"
    (report,) = engine.step(opening(0, compile_(Regex("1-2-3-4"))), [Feed(0, 99, 2)])
    assert (report.text, engine.rows[0].cache.length) == ("1-2", len(PROMPT) + 2)


def test_an_empty_mask_is_fatal_only_where_it_is_reached(engine_for, compile_, monkeypatch):
    fill = LocalMatcher.mask
    monkeypatch.setattr(LocalMatcher, "mask", lambda self: bytes(36) if self.tokens[-1:] == [ord("b")] else fill(self))
    engine, grammar = engine_for(), compile_(Regex("1[ab]2"))
    for row, (favoured, ending) in enumerate([("a", "stop"), ("b", "allows no token after the answer's first 2")]):
        changes = opening(row, grammar, logit_bias={ord(favoured): 99})
        _, report = finish(engine, row, changes, lambda answered: b"1b2"[answered:])
        assert ending in str(report.error if isinstance(report, Fault) else report.finish)


@pytest.mark.parametrize("kind", ["untied", "tied", "4-bit", "capped", "tuned"])
def test_the_head_runs_only_for_the_few_tokens_that_masks_allow(vocabulary, compile_, monkeypatch, kind):
    monkeypatch.setattr(limits, "MASK_LEAD_SECONDS", 60)
    monkeypatch.setattr(Head, "seconds", lambda _, hidden, ids: 9 if ids is None else 1)
    network = tiny.model({"tied": "qwen2", "4-bit": "qwen2", "capped": "gemma2"}.get(kind, "llama"))
    if kind == "4-bit":
        nn.quantize(network, 32, 4)
    if kind == "tuned" and HAS_KERNEL:
        tune(network, Kernel())
    forward, narrowed, only = MlxForward(network), [], Head.only
    monkeypatch.setattr(Head, "only", lambda head, ids: narrowed.append(len(ids)) or only(head, ids))
    engine, answers = Engine(forward, vocabulary), []
    assert forward.few == 256
    for row, forward.few in enumerate([0, 12]):
        changes = opening(row, compile_(KEYED), temperature=1, logprobs=3)
        reports = [step_with(engine, row, [34], changes), *(step_with(engine, row, []) for _ in range(4))]
        answers.append([top for report in reports for step in report.logprobs for top in step.top])
    assert narrowed == [10, 1, 10], "inside a key, the model's own wish is not read"
    assert [top.token for top in answers[0]] == [top.token for top in answers[1]]
    assert [top.logprob for top in answers[0]] == pytest.approx([top.logprob for top in answers[1]], abs=1e-4)


def test_a_row_keeps_its_logits_and_never_samples_before_its_grammar(engine_for, compile_):
    engine = engine_for()
    open_, attach = opening(0, compile_(Regex("7x")))
    (waiting,) = engine.step([open_], [Feed(0, 99)])
    assert (waiting.unfed, waiting.completion_tokens) == (0, 0)
    (sampled,) = engine.step([attach], [Feed(0, 0)])
    assert (sampled.text, sampled.forward_passes) == ("7", 1)


@pytest.fixture
def stuck_masks(monkeypatch):
    gate, fill = threading.Event(), LocalMatcher.mask
    monkeypatch.setattr(LocalMatcher, "mask", lambda matcher: gate.wait() and fill(matcher))
    monkeypatch.setattr("maskloop.engine.masks.wait", lambda masks, seconds: None)
    yield gate
    gate.set()


def test_a_late_mask_makes_only_its_own_row_sit_out(engine_for, compile_, stuck_masks):
    engine, changes = engine_for(), opening(0, compile_(Regex("7x"))) + opening(1)
    for step in range(1, 4):
        late, plain = engine.step(changes if step == 1 else [], [Feed(0, 99), Feed(1, 99)])
        assert (late.completion_tokens, plain.completion_tokens) == (0, step)
    stuck_masks.set()
    tokens, report = finish(engine, 0)
    assert (bytes(tokens), report.forward_passes) == (b"7x", 2)


def test_a_row_that_is_paused_in_mid_mask_answers_as_it_would_have(engine_for, compile_, stuck_masks, monkeypatch):
    monkeypatch.setattr(limits, "SLOW_SECONDS", 0)
    engine, options = engine_for(), {"grammar": compile_(PATTERN), "temperature": 1}
    (late,) = engine.step(opening(0, **options), [Feed(0, 99)])
    assert late.slow
    engine.step([Pause(0)], [])
    stuck_masks.set()
    while not engine.step([Pause(0)] if not engine.rows[0].masks.busy else [], [Feed(0, 99)])[0].finish:
        pass
    assert engine.rows[0].input.tokens[len(PROMPT) :] == finish(engine, 1, opening(1, **options))[0]


def test_an_answer_that_nothing_can_follow_ends_without_another_pass(engine_for, compile_):
    engine = engine_for()
    _, report = finish(engine, 0, opening(0, compile_(Regex("7x"))))
    assert (report.finish, engine.rows[0].cache.length) == ("stop", len(PROMPT) + 1)


def test_a_token_that_the_matcher_rejects_fails_its_row(engine_for, compile_, monkeypatch):
    monkeypatch.setattr(LocalMatcher, "mask", lambda matcher: None)
    _, report = finish(engine_for(), 0, opening(0, compile_(PATTERN), logit_bias={ord("!"): 99}))
    assert "rejects token 33" in str(report.error)


def test_a_failed_pass_ends_its_rows_and_the_next_is_served(engine_for, monkeypatch):
    engine = engine_for()
    expected, _ = finish(engine, 0, opening(0))
    with monkeypatch.context() as patch:
        patch.setattr(mx.fast, "rms_norm", lambda *_: 1 / 0)
        reports = engine.step(opening(1) + opening(2), [Feed(1, 99), Feed(2, 99)])
    assert [type(report.error) for report in reports] == [ModelError, ModelError]
    assert finish(engine, 3, opening(3))[0] == expected


@pytest.mark.parametrize("opens", [(), (tiny.TURN, 10)])
def test_the_grammar_starts_after_the_thinking_whatever_a_draft_holds(engine_for, compile_, vocabulary, opens):
    engine, thought = engine_for(), Thought(opens, (tiny.TURN, 10, 10), budget=5)
    options = {"grammar": compile_(PATTERN), "thought": thought, "max_tokens": 40, "temperature": 1, "seed": 2}
    options["logit_bias"] = dict.fromkeys(b"0123456789abcdef-", 20) | {tiny.TURN: 40 if opens else -20}
    expected, plain = finish(engine, 0, opening(0, **options))
    assert expected[plain.thinking_tokens - 3 : plain.thinking_tokens] == [tiny.TURN, 10, 10]
    assert re.fullmatch(
        PATTERN.pattern, b"".join(vocabulary.tokens[t] for t in expected[plain.thinking_tokens :]).decode()
    )
    for row, flaw in enumerate([None, *range(3, 12)], 1):
        guesses = [token if at != flaw else ord("{") for at, token in enumerate(expected)]
        tokens, drafted = finish(engine, row, opening(row, **options), lambda done, g=guesses: g[done : done + 7])
        assert (tokens, drafted.thinking_tokens, drafted.finish) == (expected, plain.thinking_tokens, "stop")
        assert drafted.forward_passes < plain.forward_passes / 2
