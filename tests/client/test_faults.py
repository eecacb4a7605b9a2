"""A connection whose server is missing, is something else, or drops requests. A relay stands before a real daemon."""

import json
import logging
import threading
from contextlib import contextmanager

import pytest

import maskloop
from maskloop import Regex, UnavailableError, limits
from maskloop.client import replies
from maskloop.client.address import Address
from tests.support.daemons import ENDLESS, PROSE
from tests.support.relay import Relay, forever, relaying, status, unserved_url

KEY = "key-that-is-secret"


@pytest.fixture(scope="module")
def server(daemon):
    with relaying(daemon) as server:
        yield server


@pytest.fixture
def relayed(server, monkeypatch):
    monkeypatch.setattr(limits, "FIRST_PAUSE_SECONDS", 0.001)

    @contextmanager
    def relayed(faults=(), listing=None, url=server.url, **options):
        server.faults, server.listing, server.paths = iter(faults), listing, []
        with maskloop.connect(url, **options) as llm:
            yield llm

    return relayed


@pytest.fixture
def nowhere():
    with unserved_url() as url:
        yield url


DROPS = {
    "a closed connection": lambda relay: None,
    "a proxy's page": lambda relay: relay.reply(502, b"<html>Bad gateway</html>"),
    "a router's failure": status(500, "call_upstream_request_error"),
    "a draining daemon": status(503, "shutting_down", retry_after=0),
    "a short body": lambda relay: relay.pass_on(lambda content: content[:20], content_length=1000),
    "half a reply": lambda relay: relay.pass_on(lambda content: content[:20]),
}


@pytest.mark.parametrize("drop", DROPS)
def test_a_dropped_request_is_sent_again(relayed, server, drop):
    with relayed([DROPS[drop], DROPS[drop], Relay.pass_on, DROPS[drop]]) as llm:
        assert llm.generate(PROSE).text == "abcd"
        with llm.stream(PROSE) as stream:
            assert "".join(chunk.text for chunk in stream) == "abcd"
    assert next(server.faults, None) is None


@pytest.mark.parametrize("end", [b"", b"data: [DONE]\n\n", b'data: {"error": {}}\n\ndata: [DONE]\n\n', b'data: {"ma'])
def test_a_stream_that_has_begun_is_neither_restarted_nor_taken_as_complete(relayed, end):
    def cut(content):
        return content[: content.rindex(b"data: {")] + end

    with relayed([lambda relay: relay.pass_on(cut)]) as llm, llm.stream(PROSE) as stream:
        said = []
        with pytest.raises(UnavailableError, match="broke off"):
            said.extend(chunk.text for chunk in stream)
        assert "".join(said) == "abcd"
        with pytest.raises(UnavailableError):
            _ = stream.result


def test_a_router_that_has_forgotten_its_replicas_is_waited_for(relayed):
    with relayed([Relay.pass_on, status(404, "model_not_found")]) as llm:
        assert llm.generate(PROSE) == llm.generate(PROSE)


def test_a_full_server_refuses_one_call_and_delays_many(relayed):
    full = status(429, "overloaded", retry_after=0)
    with relayed([full, Relay.pass_on, *[full] * 6]) as llm:
        with pytest.raises(maskloop.OverloadedError):
            llm.generate(PROSE)
        assert [outcome.text for _, outcome in llm.generate_many(enumerate([PROSE] * 3))] == ["abcd"] * 3


def test_retries_end_with_the_timeout_and_heed_retry_after(relayed):
    with relayed([status(503, retry_after=20)]) as llm, pytest.raises(TimeoutError, match=r"timeout of 0\.2 s"):
        llm.generate(PROSE, timeout=0.2)


@pytest.mark.parametrize(
    ("fault", "kind"), [(status(504, "timeout"), TimeoutError), (status(500, "model_failed"), maskloop.ModelError)]
)
def test_a_failure_that_the_daemon_reports_is_not_tried_again(relayed, fault, kind):
    with relayed([fault]) as llm, pytest.raises(kind):
        llm.generate(PROSE)


def test_a_server_that_stays_lost_ends_a_bulk_call_with_an_outcome_for_each_prompt_sent(relayed, server, monkeypatch):
    monkeypatch.setattr(limits, "BULK_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(limits, "LEAST_IN_FLIGHT", 4)
    monkeypatch.setattr(limits, "READ_AHEAD_BATCHES", 0)

    def prompts():
        server.faults = forever(status(503))
        yield from enumerate([PROSE] * 1000)

    outcomes = []
    with relayed() as llm, pytest.raises(UnavailableError, match="some prompts were not sent"):
        outcomes.extend(llm.generate_many(prompts()))
    assert {key: type(outcome) for key, outcome in outcomes} == dict.fromkeys(range(4), UnavailableError)


def test_a_bulk_call_holds_two_batches_for_each_replica_that_answers(relayed, monkeypatch):
    monkeypatch.setattr(limits, "LEAST_IN_FLIGHT", 1)
    together = threading.Barrier(6, timeout=60)

    def replica(name, wait=lambda: None):
        def change(content):
            reply = json.loads(content)
            reply["maskloop"]["replica"] |= {"id": name, "seats": 1}
            wait()
            return json.dumps(reply).encode()

        return lambda relay: relay.pass_on(change)

    with relayed([replica("a"), replica("b"), replica("c"), *[replica("a", together.wait)] * 6]) as llm:
        assert [outcome.text for _, outcome in llm.generate_many(enumerate([PROSE] * 8))] == ["abcd"] * 8
    assert not together.broken


def without_the_field(relay):
    del relay.body["maskloop"]
    relay.pass_on()


@pytest.mark.parametrize(
    "fault",
    [
        without_the_field,
        lambda relay: relay.reply(200, b"<html>Welcome</html>"),
        lambda relay: relay.reply(200, b'{"maskloop": {"result": 1}}'),
        lambda relay: relay.reply(301, location="/elsewhere"),
        status(400, message="unknown field"),
        status(404),
    ],
)
def test_a_server_that_is_not_maskloop_gives_an_error_and_no_answer(relayed, fault):
    with relayed([fault, fault]) as llm:
        with pytest.raises(UnavailableError, match="is not this version of maskloop"):
            llm.generate(PROSE, output=Regex("x"))
        with pytest.raises(UnavailableError, match="is not this version"), llm.stream(PROSE, output=Regex("x")):
            pytest.fail("the stream began")


def test_a_wrong_url_fails_without_the_patience_that_a_lost_replica_gets(nowhere, daemon, monkeypatch):
    for name in ("PATIENCE_SECONDS", "BULK_PATIENCE_SECONDS"):
        monkeypatch.setattr(limits, name, float("inf"))
    for url in (nowhere, f"{daemon.url}/other"):
        with maskloop.connect(url) as llm:
            with pytest.raises(UnavailableError, match=url):
                llm.generate(PROSE)
            with pytest.raises(UnavailableError, match=url):
                next(llm.generate_many({1: PROSE}))


@pytest.mark.parametrize("form", ["http://{}", "http://{}/", "http://{}/v1", "http://{}/v1/", "{}"])
def test_a_url_may_be_written_in_any_usual_way(daemon, form):
    with maskloop.connect(form.format(daemon.url.removeprefix("http://"))) as llm:
        assert llm.stats().context == 2048


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("", None),
        (None, None),
        ("ftp://localhost", None),
        ("localhost:port", None),
        ("localhost:99999", None),
        (f"http://me:{KEY}@localhost", None),
        (f"localhost?key={KEY}", None),
        ("localhost", f"{KEY}\nmore"),
    ],
)
def test_a_malformed_address_is_refused_at_once_and_no_secret_is_quoted(url, key):
    with pytest.raises(ValueError, match="api_key" if key else "url must be") as raised:
        maskloop.connect(url, api_key=key)
    assert KEY not in str(raised.value)


def test_the_model_is_the_servers_own_unless_it_has_several(relayed):
    with relayed(model="other:7b") as llm:
        assert llm.generate(PROSE).text == "abcd"
    with relayed(model="absent") as llm, pytest.raises(maskloop.ModelError, match="'absent' not found"):
        llm.generate(PROSE)
    with (
        relayed(listing=b'{"data": [{"id": "one"}, {"id": "two"}]}') as llm,
        pytest.raises(maskloop.ModelError, match="one, two"),
    ):
        llm.generate(PROSE)


def test_a_short_name_is_left_to_the_daemon_if_an_alias_may_mean_another_model():
    listing = {"data": [{"id": name} for name in ("org/base", "org/tuned", "base:latest")]}
    asked = [replies.model_name(listing, Address.read("http://127.0.0.1", name, None)) for name in ("base", "tuned")]
    assert asked == ["base", "org/tuned"]


def test_the_key_comes_from_the_environment_and_is_never_shown(relayed, monkeypatch, caplog):
    def refuse(relay):
        status(401, message=f"{relay.headers['authorization']} is wrong")(relay)

    monkeypatch.setenv("MASKLOOP_API_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    with relayed([status(503), refuse]) as llm:
        with pytest.raises(UnavailableError, match=r"Bearer \[the key\] is wrong") as raised:
            llm.generate(PROSE)
        assert KEY not in f"{llm!r} {vars(llm)} {raised.value!r} {caplog.text}"


def test_a_proxy_is_used_except_for_loopback(relayed, server, nowhere, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", nowhere)
    with relayed() as llm:
        assert llm.generate(ENDLESS, max_tokens=1).text == "z"
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setattr("maskloop.client.connections.is_local", lambda host: False)
    with relayed(url=nowhere) as llm:
        assert llm.generate(ENDLESS, max_tokens=1).text == "z"
    assert server.paths == [f"{nowhere}/v1/models"]
