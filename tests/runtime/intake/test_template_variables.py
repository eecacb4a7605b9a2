"""`chat_template_kwargs` reach the chat template as data, and as nothing else."""

import pytest

from maskloop import limits
from maskloop.errors import ArgumentError
from tests.support import tiny
from tests.support.templates import Model, chat

LISTING = (
    "{% if persona %}<turn>{{ persona | tojson }}<end>{% endif %}"
    "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}"
    "{% if share is defined %}{{ 1 / share }}{% endif %}{{ reasoning_effort }}"
)
ASKING = "{% if not enable_thinking %}<think></think>{% endif %}"


@pytest.fixture(scope="module")
def model():
    return Model.with_template(chat(listing=LISTING, asking=ASKING))


def test_variables_reach_the_template(model):
    variables = {"persona": {"likes": ["é", 1, None]}, "documents": [{"text": "A"}], "unused": 1}
    assert model.shown("Q", chat_template_kwargs=variables).startswith('<turn>{"likes": ["é", 1, null]}<end>[A]')


def test_a_special_token_in_a_variable_stays_text(model):
    def ends(word):
        row = model.request("Q", chat_template_kwargs={"persona": {word: [word]}, "documents": [{"text": word}]}).row
        assert model.text(row.prompt).count(word) >= 3
        return row.prompt.count(tiny.END)

    assert ends("<end>") == ends("plain") == 2


@pytest.mark.parametrize(
    "name",
    [
        *("chat_template", "tokenize", "return_tensors", "continue_final_message", "add_generation_prompt"),
        *("conversation", "conversations", "tokenizer_kwargs", "self", "messages", "tools", "eos_token", "image_token"),
        *("raise_exception", "strftime_now", "namespace", "range"),
    ],
)
def test_a_name_that_would_be_more_than_data_is_refused(model, name):
    with pytest.raises(ArgumentError, match=f"can't set '{name}'"):
        model.request("Q", chat_template_kwargs={name: "{{ 7 * 7 }}"})


def nested(levels):
    return [nested(levels - 1)] if levels else 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"chat_template_kwargs": {"a": "x" * limits.TEMPLATE_VARIABLES_BYTES}}, "the limit is 1,048,576"),
        ({"chat_template_kwargs": {"a": nested(limits.TEMPLATE_VARIABLES_DEPTH)}}, "nested deeper"),
        ({"chat_template_kwargs": {"a": "\udcff"}}, "UTF-8"),
        ({"chat_template_kwargs": {"share": 0}}, "refuses .* chat_template_kwargs: division by zero"),
        ({"chat_template_kwargs": {"documents": ["A"]}}, "refuses .* chat_template_kwargs"),
        ({"chat_template_kwargs": {"enable_thinking": "no"}}, "must be true or false"),
        ({"chat_template_kwargs": {"a": 1}, "raw": True}, "raw=True"),
    ],
)
def test_bad_variables_are_refused_with_the_cause(model, options, words):
    with pytest.raises(ArgumentError, match=words):
        model.request("Q", **options)


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("think", [None, True, False, 9])
def test_enable_thinking_is_only_the_default_of_think(model, think, enabled):
    row = model.request("Q", chat_template_kwargs={"enable_thinking": enabled}, think=think).row
    same = model.request("Q", think=enabled if think is None else think).row
    assert (row.prompt, row.thought) == (same.prompt, same.thought)


def test_a_level_of_think_wins_over_reasoning_effort(model):
    assert model.shown("Q", think=True, chat_template_kwargs={"reasoning_effort": "max"}).startswith("max")
    assert model.shown("Q", think="low", chat_template_kwargs={"reasoning_effort": "max"}).startswith("low")
