"""Through `Runtime`, on real models."""

import asyncio
import json

import jsonschema
import pytest
from mlx_lm.utils import load_tokenizer
from pydantic import BaseModel, field_validator

from maskloop import AnswerError, Choice, ConstraintError, ContextError, IncompleteError, Regex, Runtime, ToolCall
from maskloop.engine.model.tokenizer import Tokenizer
from maskloop.runtime.intake.request import Intake
from maskloop.testing import scripted
from tests.support import daemons, tiny
from tests.support.daemons import CALLS, END_THINK, PROSE, THINKS
from tests.support.tiny import EOS, EXTRA, token

pytestmark = pytest.mark.usefixtures("shared_workers")

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SIZE = {"type": "object", "properties": {"size": {"enum": ["S", "M"]}}, "required": ["size"]}
TOOLS = [{"name": "flag", "parameters": FLAG}, {"type": "function", "function": {"name": "size", "parameters": SIZE}}]
FLAGGED = ToolCall("flag", {"ok": True})


async def both_ways(runtime, prompt, **options):
    """The result, having checked that the chunks of a stream join into the same."""
    async with runtime.stream(prompt, **options) as stream:
        chunks = [chunk async for chunk in stream]
    result = stream.result
    assert result == await runtime.generate(prompt, **options)
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert "".join(chunk.thinking for chunk in chunks) == (result.thinking or "")
    assert tuple(entry for chunk in chunks for entry in chunk.logprobs) == (result.logprobs or ())
    for index, call in enumerate(result.tool_calls):
        pieces = [piece for chunk in chunks for piece in chunk.tool_calls if piece.index == index]
        assert {(piece.id, piece.name) for piece in pieces} == {(call.id, call.name)}
        assert json.loads("".join(piece.arguments for piece in pieces)) == call.arguments
    return result


def prompt_of(folder, prompt, output=None, **options):
    inner = load_tokenizer(folder)
    return inner.decode(Intake(Tokenizer(inner, tiny.WIDTH), 2048).prepare(prompt, output, options).row.prompt)


@pytest.mark.parametrize(
    ("prompt", "choice", "calls", "text"),
    [
        (CALLS, "auto", [FLAGGED], ""),
        (PROSE, "auto", [], "abcd"),
        (PROSE, "required", [FLAGGED], ""),
        (PROSE, "size", [ToolCall("size", {"size": "M"})], ""),
        (CALLS, {"type": "function", "function": {"name": "size"}}, [ToolCall("size", {"size": "M"})], ""),
    ],
)
async def test_tool_choice_is_obeyed(qwen, prompt, choice, calls, text):
    result = await both_ways(qwen, prompt, tools=TOOLS, tool_choice=choice)
    assert (list(result.tool_calls), result.text) == (calls, text)
    assert result.finish_reason == ("tool_calls" if calls else "stop")


async def test_calls_come_together_unless_that_is_forbidden(qwen):
    eager = {"tools": TOOLS, "logit_bias": {EOS: -10}, "frequency_penalty": 1}
    assert (await both_ways(qwen, CALLS, **eager)).tool_calls == (FLAGGED, FLAGGED)
    assert (await both_ways(qwen, CALLS, **eager, parallel_tool_calls=False)).tool_calls == (FLAGGED,)
    assert (await both_ways(qwen, CALLS, **eager, tool_choice="flag")).tool_calls == (FLAGGED,)


async def test_a_call_has_no_value_and_an_answer_beside_tools_has_one(qwen):
    called = await qwen.generate(CALLS, tools=TOOLS, output=SIZE)
    with pytest.raises(IncompleteError, match="tool_calls"):
        _ = called.value
    assert (await both_ways(qwen, PROSE, tools=TOOLS, output=SIZE)).value == {"size": "M"}


async def test_a_model_that_would_talk_and_whose_second_choice_is_a_call_answers_only_once_it_has_results(qwen):
    options = {"tools": TOOLS, "output": SIZE, "logit_bias": {daemons.CALL: 10}}
    (call,) = (await qwen.generate(PROSE, parallel_tool_calls=False, **options)).tool_calls
    turns = [{"role": "user", "content": "Which?"}, {"role": "assistant", "tool_calls": [call]}]
    assert (await qwen.generate([*turns, {"role": "tool", "content": PROSE}], **options)).value == {"size": "M"}
    thought = await qwen.generate([*turns, {"role": "tool", "content": THINKS}], think=True, **options)
    assert thought.thinking == "xEND!"


async def test_a_call_that_is_cut_off_is_not_returned(qwen):
    result = await both_ways(qwen, CALLS, tools=TOOLS, max_tokens=36)
    assert (result.finish_reason, result.tool_calls, result.text) == ("length", (), "")


async def test_a_model_with_no_format_of_its_own_calls_tools_in_a_batch(tmp_path):
    options = {"tools": TOOLS, "tool_choice": "required", "temperature": 1, "parallel_tool_calls": False}
    async with Runtime.open(tiny.save(tmp_path, settings=tiny.config("llama", max_position_embeddings=999))) as runtime:
        results = await asyncio.gather(*(runtime.generate("go", seed=seed, **options) for seed in range(12)))
    calls = [call for result in results for call in result.tool_calls]
    assert (len(calls), {call.name for call in calls}) == (12, {"flag", "size"})
    for call in calls:
        jsonschema.validate(call.arguments, {"flag": FLAG, "size": SIZE}[call.name])


async def test_a_class_is_a_tool_and_its_validators_run(qwen):
    class Flag(BaseModel):
        """Raise the flag."""

        ok: bool

    class Never(Flag):
        @field_validator("ok")
        @classmethod
        def refuse(cls, value):
            raise ValueError("never")

    assert (await qwen.generate(CALLS, tools=[Flag])).tool_calls == (ToolCall("Flag", {"ok": True}),)
    with pytest.raises(AnswerError, match="never"):
        await qwen.generate(PROSE, tools=[Flag, Never], tool_choice=Never)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"tools": TOOLS, "tool_choice": "other"}, ValueError, r"one of the tools \(flag, size\)"),
        ({"tool_choice": "required"}, ValueError, "there are no tools"),
        ({"tools": TOOLS * 2}, ValueError, "two tools are named 'flag'"),
        ({"tools": [{"type": "web_search"}]}, ValueError, 'tool 0 must be .* "function"'),
        ({"tools": [{"name": "f", "schema": FLAG}]}, ValueError, 'goes in "parameters"'),
        ({"tools": [{"name": 'a"b'}]}, ValueError, '"name" of tool 0'),
        ({"tools": [{"name": "f", "parameters": {"type": "odd"}}]}, ConstraintError, "tool 'f': schema at /type"),
        ({"tools": [{"name": "f", "description": "x" * 3000}]}, ContextError, "context of 2,048"),
        ({"tools": TOOLS, "output": Regex("a")}, ConstraintError, "not beside a regex"),
        ({"tools": TOOLS, "raw": True}, ValueError, "raw=True"),
        ({"think": "hard"}, ValueError, '"low", "medium" or "high"'),
    ],
)
async def test_what_cannot_be_honoured_is_refused(qwen, options, error, words):
    with pytest.raises(error, match=words):
        await qwen.generate(PROSE, **options)


@pytest.mark.parametrize(
    ("options", "text"), [({}, "abcd"), ({"output": FLAG}, '{"ok": true}'), ({"output": Choice(["no"])}, "no")]
)
async def test_a_model_thinks_freely_and_then_answers_in_shape(qwen, options, text):
    result = await both_ways(qwen, THINKS, think=True, logprobs=1, **options)
    assert (result.thinking, result.text, result.usage.thinking_tokens) == ("xEND!", text, 4)
    assert "".join(entry.text for entry in result.logprobs) == text


async def test_a_model_may_choose_not_to_think_and_thinks_only_if_asked(qwen):
    assert (await both_ways(qwen, PROSE, think=True, output=FLAG)).thinking is None
    result = await both_ways(qwen, THINKS, output=FLAG)
    assert (result.thinking, result.value) == (None, {"ok": True})


async def test_a_budget_ends_the_thinking_and_nothing_else_does(qwen):
    stubborn = {"logit_bias": {END_THINK: -90, EOS: 25}, "output": FLAG, "stop": "D!"}
    assert (await both_ways(qwen, THINKS, think=1, **stubborn)).thinking == "xEN"
    result = await both_ways(qwen, THINKS, think=20, **stubborn)
    assert (result.usage.thinking_tokens, result.value) == (22, {"ok": True})
    assert (await qwen.generate(THINKS, think="low", **stubborn)).usage.thinking_tokens == 514
    cut = await both_ways(qwen, THINKS, think=True, max_tokens=9, **stubborn)
    assert (cut.finish_reason, cut.text) == ("length", "")


async def test_a_model_thinks_and_then_calls(qwen):
    result = await both_ways(qwen, THINKS, think=True, tools=TOOLS, tool_choice="required")
    assert (result.thinking, result.tool_calls) == ("xEND!", (FLAGGED,))


async def test_a_stream_that_pauses_in_its_thinking_goes_on_unchanged(qwen, monkeypatch):
    monkeypatch.setattr("maskloop.limits.UNREAD_CHUNKS", 2)
    options = {"think": 150, "logit_bias": {END_THINK: -90}, "output": FLAG}
    async with qwen.stream(THINKS, **options) as stream:
        alone = await qwen.generate(THINKS, **options)
        assert qwen.stats().requests == 1
        assert "".join([chunk.thinking async for chunk in stream]) == alone.thinking
    assert stream.result.value == {"ok": True}


HARMONY = (
    "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}Effort: {{ reasoning_effort | default('medium') }}"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<end>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant"
)
GEMMA = (
    "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{% if enable_thinking %}Think.{% endif %}"
    "{% for m in messages %}<turn>{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<|tool_call>call:{{ c.function.name }}"
    '{ {%- for k, v in c.function.arguments.items() %}{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}<tool_call|>{% endfor %}'
    "<end>{% endfor %}<turn>>"
)


@pytest.mark.parametrize(
    ("template", "special"),
    [
        (HARMONY, ["<|channel|>", "<|end|>", "<|start|>", "<|message|>", "<|constrain|>"]),
        (GEMMA, ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']),
    ],
    ids=["harmony", "gemma"],
)
async def test_a_format_made_of_special_tokens_is_written_with_them(tmp_path, template, special):
    marks = range(EXTRA, EXTRA + 5)
    liking = dict.fromkeys(marks[2:], 5) | {marks[0]: 6, token("ab"): 7, EOS: 8}
    opens = {(token(">"), EXTRA): 30}
    tiny.save_scripted(tmp_path, [], logits=liking, after=opens, template=template, special=special)
    async with Runtime.open(tmp_path) as runtime:
        result = await both_ways(runtime, "go", tools=TOOLS, tool_choice="size", think=2, logprobs=0)
        assert (result.thinking, result.tool_calls) == ("abab", (ToolCall("size", {"size": "M"}),))
        assert EXTRA + 3 in [entry.token for entry in result.logprobs]
        assert (await both_ways(runtime, "go", output=FLAG, think=1)).value == {"ok": True}  # It takes fewer tokens.
        # Only the row that may call a tool can write them.
        assert (await runtime.generate("go", output=Regex(".{2}"), logit_bias={EXTRA + 2: 50})).text == "ab"


def test_a_level_goes_to_a_template_that_has_levels(tmp_path):
    tiny.save(tmp_path, template=HARMONY, special=["<|channel|>", "<|end|>", "<|start|>", "<|message|>"])
    assert prompt_of(tmp_path, "go", think="low").startswith("Effort: low")
    assert prompt_of(tmp_path, "go", think="low").endswith("assistant<|channel|>analysis<|message|>")
    assert prompt_of(tmp_path, "go").endswith("assistant<|channel|>final<|message|>")


async def test_a_template_that_always_opens_the_thinking_is_closed_or_followed(tmp_path):
    chain = {
        (EXTRA, token("ab")): 30,
        (token("ab"), EXTRA + 1): 30,
        (EXTRA + 1, token("cd")): 30,
        (token("cd"), EOS): 30,
    }
    tiny.save_scripted(tmp_path, [], after=chain, template=tiny.TEMPLATE + "<think>", added=["<think>", "</think>"])
    async with Runtime.open(tmp_path) as runtime:
        results = [await both_ways(runtime, "go", think=think) for think in (True, False)]
    assert [(result.thinking, result.text) for result in results] == [("ab", "cd"), (None, "cd")]


HISTORY = [
    {"role": "user", "content": "Go"},
    {"role": "assistant", "content": None, "thinking": "Hm", "tool_calls": [ToolCall("flag", {"ok": "<end>"}, "a")]},
    {"role": "tool", "tool_call_id": "a", "content": "done"},
]


def test_earlier_calls_reach_a_template_in_its_own_terms(talker):
    prompt = prompt_of(talker, HISTORY, tools=TOOLS[:1])
    assert prompt.startswith('<turn>tools:[{"type": "function", "function": {"name": "flag", "description": ""')
    assert '<think>Hm</think><tool_call>\n{"name": "flag", "arguments": {"ok": "<end>"}}\n</tool_call><end>' in prompt
    assert "<turn>tool:done<end>" in prompt


def test_earlier_calls_are_spelt_out_for_a_template_that_knows_none(folder):
    prompt = prompt_of(folder, [*HISTORY, {"role": "User", "content": "And?"}], tools=TOOLS)
    assert json.dumps(SIZE) in prompt.partition("<end>")[0]
    assert 'assistant:{"name": "flag", "arguments": {"ok": "<end>"}}<end><turn>user:flag returned: done\nAnd?' in prompt


def test_a_special_token_in_any_part_of_a_request_stays_text(talker):
    inner = load_tokenizer(talker)
    intake = Intake(Tokenizer(inner, tiny.WIDTH), 2048)

    def ends(word):
        tool = {"name": "f", "description": word, "parameters": {"properties": {word: {"const": word}}}}
        turn = {"role": word, "content": word, "thinking": word, "tool_calls": [ToolCall("f", {word: word})]}
        return intake.prepare([turn, HISTORY[0]], None, {"tools": [tool]}).row.prompt.count(tiny.END)

    assert ends("<end>") == ends("plain") == 3


async def test_a_request_can_have_a_smaller_context(qwen):
    result = await qwen.generate(daemons.ENDLESS, context=40)
    assert (result.finish_reason, result.usage.prompt_tokens + result.usage.completion_tokens) == ("length", 40)


async def test_a_window_limits_what_penalties_count(qwen):
    async def text(window):
        return (await qwen.generate(daemons.ENDLESS, frequency_penalty=10, penalty_window=window, max_tokens=5)).text

    assert (await text(None))[:4] == (await text(3))[:4] == 'zzz"'
    assert await text(2) == await text(0) == "zzzzz"


async def test_a_script_can_call_tools_and_is_held_to_their_schemas():
    runtime = scripted([FLAGGED, [FLAGGED, FLAGGED], "Done.", ToolCall("flag", {"ok": 1}), "No."])
    results = [await runtime.generate("go", tools=TOOLS) for _ in range(3)]
    assert [(len(result.tool_calls), result.text) for result in results] == [(1, ""), (2, ""), (0, "Done.")]
    with pytest.raises(AnswerError, match="call of 'flag'"):
        await runtime.generate("go", tools=TOOLS)
    with pytest.raises(AnswerError, match="calls no tool"):
        await runtime.generate("go", tools=TOOLS, tool_choice="required")


def test_a_callers_own_keys_in_a_message_are_left_alone(folder):
    turn = {"role": "user", "content": "Q", "source": "x" * 2_000_000, "file": "\udcff"}
    assert prompt_of(folder, [turn]) == prompt_of(folder, "Q")


def test_with_no_tools_on_offer_a_template_with_a_format_of_its_own_keeps_it(tmp_path):
    template = tiny.TEMPLATE.replace("<end>", "{% for c in m.tool_calls %}[{{ c.function.name }}()]{% endfor %}<end>")
    assert "assistant:[flag()]<end><turn>tool:done" in prompt_of(tiny.save(tmp_path, template=template), HISTORY)
