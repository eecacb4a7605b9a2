"""Thinking begins and ends as the template writes it, whoever asked for it."""

from itertools import pairwise

import pytest
from mlx_lm.utils import load_tokenizer

from maskloop import Runtime
from maskloop.engine.output import Output
from tests.support import tiny
from tests.support.templates import Model, chat, quoted
from tests.support.tiny import EOS, EXTRA, token

EMPTY = quoted("<think>\n\n</think>\n")
BY_WORD = (
    "{% set said = messages[0].content %}"
    "{% if '/no_think' in said or not (enable_thinking or '/think' in said) %}" + EMPTY + "{% endif %}"
)
FLAG = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"]}
THINK, END_THINK = EXTRA, EXTRA + 1


def thoughtful(before, after):
    return "{% if m.thinking %}" + quoted(before) + "{{ m.thinking }}" + quoted(after) + "{% endif %}{{ m.content }}"


def open_thinker(folder, asking, **more):
    """A model that thinks "ab" if its prompt leaves that open, and answers "cd"."""
    chain = [token(":"), THINK, token("ab"), END_THINK, token("\n"), token("cd"), EOS]
    after = dict.fromkeys(pairwise(chain), 30)
    template = chat(asking=asking, **more)
    return Runtime.open(tiny.save_scripted(folder, [], after=after, template=template, added=["<think>", "</think>"]))


@pytest.mark.usefixtures("shared_workers")
async def test_a_word_in_the_system_prompt_decides_and_thinking_never_reaches_the_answer(tmp_path):
    async with open_thinker(tmp_path, BY_WORD) as runtime:
        for think in (True, False):
            for system, thinks in (("/think", True), ("/no_think", False), ("Be brief.", think)):
                result = await runtime.generate("Q", system=system, think=think)
                assert (result.thinking, result.text) == ("ab" if thinks else None, "cd")
                result = await runtime.generate("Q", system=system, think=think, output=FLAG)
                assert (result.thinking, result.value) == ("ab" if thinks else None, {"ok": True})


@pytest.mark.usefixtures("shared_workers")
async def test_a_model_that_cannot_be_told_not_to_think_is_stopped_as_it_starts(tmp_path):
    async with open_thinker(tmp_path, "", reply=thoughtful("<think>", "</think>\n")) as runtime:
        result = await runtime.generate("Q")
        assert (result.thinking, result.text) == (None, "cd")
        assert (await runtime.generate("Q", output=FLAG)).usage.thinking_tokens == 0
        assert (await runtime.generate("Q", think=True)).thinking == "ab"


@pytest.mark.usefixtures("shared_workers")
async def test_a_model_cannot_close_its_thinking_a_second_time_in_its_answer(tmp_path):
    async with open_thinker(tmp_path, BY_WORD) as runtime:
        result = await runtime.generate("Q", think=True, logit_bias={END_THINK: 50}, max_tokens=8)
    assert result.text == "cd"


@pytest.mark.parametrize(("liked", "thought"), [("z", "zzz\n"), ("\n", "\n\n\n")])
async def test_a_budget_that_runs_out_ends_its_line_before_the_mark(tmp_path, monkeypatch, liked, thought):
    written = []
    append = Output.append
    monkeypatch.setattr(
        Output, "append", lambda self, sample, *rest: written.append(sample.token) or append(self, sample, *rest)
    )
    template = chat(reply=thoughtful("<think>\n", "\n</think>\n\n"))
    settings = {"logits": {token(liked): 10}, "after": {(token(":"), THINK): 30}, "added": ["<think>", "</think>"]}
    async with Runtime.open(tiny.save_scripted(tmp_path, [], template=template, **settings)) as runtime:
        await runtime.generate("Q", think=4, max_tokens=9)
    expected = [THINK, *thought.encode(), END_THINK, *b"\n\n"]
    assert written[: len(expected)] == expected


@pytest.mark.parametrize(
    ("template", "unasked", "asked", "closing"),
    [
        (
            chat(reply=thoughtful("<muse>\n", "\n</muse>\n"), asking=quoted("<muse>\n")),
            "<muse>\n</muse>\n",
            "<muse>\n",
            "\n</muse>\n",
        ),
        (
            chat(reply=thoughtful("<|hm|>", "<|done|><turn>assistant:").replace("{{ m.content", "<|say|>{{ m.content")),
            "<|say|>",
            "<|hm|>",
            "<|done|><turn>assistant:<|say|>",
        ),
        (chat(asking="{{ '<think>' if thinking else '</think>' }}"), "</think>", "<think>", "</think>"),
        (
            chat(asking="<think>{{ '</think>' * (reasoning_effort != 'high') }}"),
            "<think></think>",
            "<think>",
            "</think>",
        ),
    ],
    ids=["marks of its own", "a message of its own", "another switch", "a level for a switch"],
)
def test_marks_and_switches_are_learnt_from_the_template(template, unasked, asked, closing):
    model = Model.with_template(template)
    row = model.request("Q", think=True).row
    assert model.shown("Q").endswith(f"assistant:{unasked}")
    assert model.text(row.prompt).endswith(f"assistant:{asked}")
    assert model.text(row.thought.before_closing + row.thought.closing) == closing


def test_marks_that_are_no_tokens_cannot_be_read_so_the_model_only_answers(tmp_path):
    model = Model(load_tokenizer(tiny.save(tmp_path, template=chat(asking="<think>{# </think> #}"))))
    request = model.request("Q", think=True)
    assert (model.text(request.row.prompt)[-15:], request.row.thought) == ("<think></think>", None)
