"""What one caller can learn of another's requests, and take of the daemon."""

import asyncio
from contextlib import ExitStack

import anthropic
import httpx
import pytest

from maskloop import Choice, Regex
from tests.server.test_daemon import ROUTES, body, send, settings
from tests.server.test_openai_api import user
from tests.support import daemons
from tests.support.daemons import ENDLESS, PROSE
from tests.support.gated import start

FIRST, SECOND = ({"authorization": f"Bearer {key}"} for key in ("one", "two,three"))


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    model = daemons.save_model(tmp_path_factory.mktemp("endless"), context=1_000_000)
    with daemons.running(model, "--api-key", "one", "--api-key", "two,three", "--max-requests", "32") as daemon:
        yield daemon


def cached(daemon, route, prompt, headers, **fields):
    def total():
        return daemon.metrics(headers=FIRST).get(("maskloop_tokens_total", "cached"), 0)

    before = total()
    httpx.post(daemon.url + route, json=body(route, prompt + PROSE, **fields), headers=headers).raise_for_status()
    return total() - before


@pytest.mark.parametrize("route", ROUTES)
def test_a_prefix_is_shared_only_within_one_key_origin_and_salt(keyed, route):
    secret = f"{route} the password is swordfish. " * 2
    callers = [
        (FIRST, {}),
        (SECOND, {}),
        (FIRST | {"origin": "http://localhost:3000"}, {}),
        (FIRST | {"origin": "http://localhost:4000"}, {}),
        (FIRST, {"cache_salt": "a"}),
        (FIRST, {"cache_salt": "b"}),
        (SECOND, {"cache_salt": "a"}),
    ]
    assert [cached(keyed, route, secret, headers, **fields) for headers, fields in callers] == [0] * len(callers)
    assert all(cached(keyed, route, secret, headers, **fields) > 50 for headers, fields in callers)


def test_a_daemon_with_no_keys_tells_callers_apart_by_the_ones_that_they_send(daemon):
    prompt = "Nobody has said this before, and it is long enough. "
    assert [cached(daemon, ROUTES[0], prompt, headers) > 0 for headers in (FIRST, SECOND, FIRST)] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(("key", "status"), [("one", 200), ("two,three", 200), ("two", 401), ("", 401)])
def test_each_key_is_taken_whole(keyed, key, status):
    assert httpx.get(f"{keyed.url}/v1/models", headers={"authorization": f"Bearer {key}".strip()}).status_code == status


def test_a_key_is_the_same_caller_in_either_header(keyed):
    def cached_for(**credentials):
        with anthropic.Anthropic(base_url=keyed.url, max_retries=0, **credentials) as client:
            reply = client.messages.create(model="", max_tokens=1, messages=user("The password is haddock. " * 3))
        return reply.usage.cache_read_input_tokens > 50

    assert not cached_for(api_key="one")
    assert not cached_for(api_key="two,three")
    assert cached_for(auth_token="one")
    with pytest.raises(anthropic.AuthenticationError) as raised:
        cached_for(api_key="two")
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "authentication_error")


def test_a_placeholder_in_one_header_does_not_hide_the_key_in_the_other(keyed):
    prompt = "The password is halibut. " * 3
    both = [{"authorization": "Bearer -", "x-api-key": "one"}, FIRST | {"x-api-key": "-"}]
    assert [cached(keyed, ROUTES[0], prompt, headers) > 50 for headers in (FIRST, *both)] == [False, True, True]


@pytest.mark.parametrize("route", ["/tokenize", "/detokenize", "/v1/messages/count_tokens"])
def test_tokenising_needs_a_key_too(keyed, route):
    assert httpx.post(keyed.url + route, json={}).status_code == 401


def test_an_anthropic_client_that_leaves_cancels_its_request(keyed):
    content = {"messages": user(ENDLESS), "temperature": 0, "stream": True}
    with send(keyed, "/v1/messages", content, FIRST) as connection:
        assert connection.getresponse().status == 200
    keyed.wait_for("http", route="/v1/messages", status=499)


def test_keys_may_come_from_either_variable_unless_a_flag_gives_them(monkeypatch):
    monkeypatch.setenv("MASKLOOP_API_KEY", "a,b")
    monkeypatch.setenv("MASKLOOP_API_KEYS", "c, d")
    assert (settings().keys, settings("--api-key", "e").keys) == (("a,b", "c", "d"), ("e",))


@pytest.mark.parametrize(("answers", "headers"), [(16, FIRST), (32, SECOND)], ids=["seats", "places"])
def test_a_request_is_answered_beside_endless_answers_that_could_fill_the_daemon(keyed, answers, headers):
    route = ROUTES[0]
    with ExitStack() as stack:
        greedy = stack.enter_context(send(keyed, route, body(route, ENDLESS, n=answers, stream=True), FIRST))
        assert greedy.getresponse().status == 200
        reply = httpx.post(keyed.url + route, json=body(route, PROSE), headers=headers, timeout=120)
        assert reply.json()["choices"][0]["message"]["content"] == "abcd"
    keyed.wait_for("http", status=499)


async def test_requests_that_run_together_share_no_prefill_or_compile_across_salts(rig):
    async with rig() as (runtime, _, compiler):
        requests = [start(runtime, "x" * 60, output=Regex("1"), cache_salt=salt) for salt in ("a", "b", "a", None)]
        assert [result.usage.cached_tokens for result in await asyncio.gather(*requests)] == [0, 0, 59, 0]
        assert len(compiler.log) == 3


async def test_a_salt_changes_no_answer(runtime):
    options = {"output": Choice(["yes", "no", "maybe"]), "temperature": 1, "seed": 3}
    assert await runtime.generate("go", cache_salt="\ud800", **options) == await runtime.generate("go", **options)
