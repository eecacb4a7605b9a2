"""What the APIs have in common, each in its own spelling."""

import json
import shutil

import httpx
import pytest

from tests.server.test_daemon import body
from tests.server.test_openai_api import FLAG, user
from tests.support import daemons
from tests.support.daemons import ENDLESS, PROSE

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
OLLAMA = "/api/chat"

RECOMMENDED = {"temperature": 30, "top_k": 9, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 3}


@pytest.fixture(scope="module")
def tuned(talker, tmp_path_factory):
    """The shared tiny model, with sampling that its makers recommend, and a variable in its template."""
    folder = shutil.copytree(talker, tmp_path_factory.mktemp("tuned") / "model")
    (folder / "generation_config.json").write_text(json.dumps(RECOMMENDED))
    (folder / "chat_template.jinja").write_text("{{ greeting }}" + daemons.TEMPLATE)
    with daemons.running(folder) as running:
        yield running


def ask(daemon, route, prompt=PROSE, **fields):
    """The answer's text, and its prompt's tokens. A field that is None is left out."""
    whole = body(CHAT if route == MESSAGES else route, prompt) | fields
    sent = {name: each for name, each in whole.items() if each is not None}
    reply = httpx.post(daemon.url + route, json=sent, timeout=120, verify=False)  # Loading certificates is slow.
    assert reply.is_success, reply.text
    reply = reply.json()
    if route == OLLAMA:
        return reply["message"]["content"], reply["prompt_eval_count"]
    if route in (CHAT, COMPLETIONS):
        (choice,) = reply["choices"]
        return choice["message"]["content"] if route == CHAT else choice["text"], reply["usage"]["prompt_tokens"]
    blocks = reply["content"] if route == MESSAGES else reply["output"][-1]["content"]
    return blocks[-1]["text"], reply["usage"]["input_tokens"] + reply["usage"].get("cache_read_input_tokens", 0)


def shaped(route, schema):
    wanted = {"type": "json_schema", "schema": schema}
    own = {RESPONSES: {"text": {"format": wanted}}, MESSAGES: {"output_config": {"format": wanted}}}
    return (own | {OLLAMA: {"format": schema}}).get(route, {"response_format": wanted})


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_the_models_own_sampling_fills_in_each_field_that_a_request_leaves_out(daemon, tuned, route):
    def drawn(server, **fields):
        fields = {"temperature": None, "seed": 1, "max_tokens": 12, "think": False} | fields
        return ask(server, route, guided_regex="[a-z7]{30}", **fields)[0]

    answers = [drawn(daemon), drawn(tuned)]
    assert answers == [drawn(daemon, temperature=1), drawn(daemon, **RECOMMENDED)]
    for own in ({"temperature": 0}, {"top_k": 0}):
        answers.append(drawn(tuned, **own))
        assert answers[-1] == drawn(daemon, **RECOMMENDED | own)
    assert len(set(answers)) == 4
    greedy = {"temperature": 0, "logit_bias": {ord("e"): 40, ord("f"): 39}}
    assert drawn(tuned, repeat_penalty=1, **greedy) == drawn(daemon, **greedy) != drawn(tuned, **greedy)


def test_on_ollamas_routes_the_models_own_sampling_comes_before_ollamas_defaults(daemon, tuned):
    def drawn(server, **options):
        text = {"type": "string", "pattern": "^[a-z7]{30}$"}
        return ask(server, OLLAMA, format=text, think=False, options={"seed": 1, "num_predict": 12} | options)[0]

    same = RECOMMENDED | {"repeat_penalty": RECOMMENDED["repetition_penalty"]}
    assert drawn(daemon) != drawn(tuned) == drawn(daemon, **same)
    assert drawn(tuned) != drawn(tuned, temperature=0) == drawn(daemon, **same | {"temperature": 0})


def test_the_templates_switch_turns_thinking_off_on_ollamas_routes_too(daemon):
    switched = ask(daemon, OLLAMA, think=None, chat_template_kwargs={"enable_thinking": False})
    assert ask(daemon, OLLAMA, think=None) != switched == ask(daemon, OLLAMA, think=False)


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES, OLLAMA])
def test_a_schema_with_descriptions_is_shown_to_the_model_unless_that_is_turned_off(daemon, route):
    """Each byte is a token, so a prompt's length tells what is in it."""

    def length(description, **fields):
        return ask(daemon, route, **shaped(route, FLAG | {"description": description}), **fields)[1]

    assert length("xyz" * 10) - length("xyz") == 27
    assert length("xyz", describe=False) == ask(daemon, route, **shaped(route, FLAG))[1] == ask(daemon, route)[1]


@pytest.mark.parametrize(
    ("route", "mark", "fields"),
    [
        (CHAT, {"prefix": True}, {}),
        (CHAT, {}, {"continue_final_message": True, "add_generation_prompt": False}),
        (RESPONSES, {}, {"continue_final_message": True}),
        (MESSAGES, {}, {}),
        (OLLAMA, {}, {}),
    ],
    ids=str,
)
def test_a_prefill_is_continued_and_a_constraint_covers_both(daemon, route, mark, fields):
    def continued(start, **more):
        turns = [*user(ENDLESS), {"role": "assistant", "content": start, **mark}]
        return ask(daemon, route, **{"input" if route == RESPONSES else "messages": turns}, **fields, **more)

    text, tokens = continued(f"so {PROSE}", think=False)
    assert (text, tokens) == ("abcd", ask(daemon, route, think=False)[1] + len("so 1"))
    assert continued('{"ok": f', **shaped(route, FLAG))[0] == "alse}"


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_openais_routes_take_an_unmarked_last_message_as_a_finished_turn(daemon, route):
    turns = [*user(PROSE), {"role": "assistant", "content": '{"ok": f'}]
    text, _ = ask(daemon, route, **{"input" if route == RESPONSES else "messages": turns}, **shaped(route, FLAG))
    assert json.loads(text) == {"ok": True}


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES, OLLAMA])
def test_chat_template_kwargs_reach_the_template_as_data(tuned, route):
    greeting = "{{ 7 * 7 }}<end>"
    assert ask(tuned, route, chat_template_kwargs={"greeting": greeting})[1] - ask(tuned, route)[1] == len(greeting)


def test_a_completion_has_no_template_for_chat_template_kwargs_to_change(tuned):
    assert ask(tuned, COMPLETIONS, chat_template_kwargs={"greeting": "Hi"}) == ask(tuned, COMPLETIONS)
