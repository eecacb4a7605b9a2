"""The daemon as an operator meets it: guards, limits, signals, settings, logs and metrics."""

import argparse
import json
import re
import signal
import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import httpx
import pytest

from maskloop.cli import serve
from maskloop.server.settings import Settings
from tests.server.test_openai_api import AS_FLAG, FLAG, both_ways, user
from tests.support import daemons
from tests.support.daemons import ENDLESS, PROSE

ROUTES = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/api/chat", "/api/generate"]
KEY = {"authorization": "Bearer s3cret"}


def body(route, prompt, **fields):
    field = "messages" if "chat" in route else "input" if "responses" in route else "prompt"
    greedy = {"options": {"temperature": 0}} if "api" in route else {"temperature": 0, "max_tokens": None}
    return {field: user(prompt) if field == "messages" else prompt, "stream": False} | greedy | fields


def send(daemon, route, content, headers=KEY):
    """A connection that has sent its request, and read nothing."""
    connection = HTTPConnection(daemon.url.removeprefix("http://"))
    connection.request("POST", route, json.dumps(content), headers)
    return closing(connection)


def message_of(response, status):
    """An error's text, having checked its status and that it has its API's shape."""
    error = response.json()["error"]
    assert response.status_code == status
    return error if response.url.path.startswith("/api/") else error["message"]


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """Its context is too long for an answer to fill."""
    return daemons.save_model(tmp_path_factory.mktemp("endless"), context=1_000_000)


@pytest.fixture(scope="module")
def guarded(endless):
    env = {"MASKLOOP_API_KEY": "s3cret", "MASKLOOP_ALLOW_ORIGIN": "https://app.example", "MASKLOOP_LOG_LEVEL": "debug"}
    with daemons.running(endless, "--max-requests", "2", "--allow-host", "models.example", env=env) as running:
        yield running


@both_ways
@pytest.mark.parametrize("route", ROUTES)
def test_a_client_that_leaves_cancels_its_request(guarded, route, stream):
    with send(guarded, route, body(route, ENDLESS, stream=stream)):
        request = guarded.wait_for("phase began", phase="decode")["request"]
    # Each round trip is some turns of the daemon's loop, and cancelling takes a fixed number of those.
    *_, before, after = (guarded.metrics(headers=KEY) for _ in range(5))
    assert [before[f"maskloop_{name}"] for name in ("requests", "rows", "cache_bytes", "http_open_requests")] == [0] * 4
    assert after["maskloop_steps_total"] <= before["maskloop_steps_total"] + 1
    guarded.wait_for("request ended", request=request, outcome="cancelled")
    guarded.wait_for("http", route=route, status=499)


def test_overload_is_a_429_with_retry_after_and_passes(guarded):
    with ExitStack() as held:
        held.enter_context(send(guarded, ROUTES[0], body(ROUTES[0], ENDLESS, n=2)))
        guarded.wait_for("phase began", phase="decode")
        for route in ROUTES:
            refusal = httpx.post(guarded.url + route, json=body(route, PROSE, stream=True), headers=KEY)
            assert ("limit of 2" in message_of(refusal, 429), refusal.headers["retry-after"]) == (True, "1")
        assert httpx.get(f"{guarded.url}/health").status_code == 200
    guarded.wait_for("http", status=499)
    assert httpx.post(guarded.url + ROUTES[0], json=body(ROUTES[0], PROSE, n=3), headers=KEY).status_code == 200
    guarded.wait_for("http", status=200, route=ROUTES[0])


def test_the_key_guards_all_but_the_health_checks(guarded):
    for path in ("/v1/models", "/api/tags", "/metrics", "/nowhere"):
        for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "Bearer é".encode()}):
            assert "API key" in message_of(httpx.get(guarded.url + path, headers=headers), 401)
    assert [httpx.get(guarded.url + path).status_code for path in ("/", "/health")] == [200, 200]
    assert httpx.get(f"{guarded.url}/api/tags", headers=KEY).status_code == 200
    assert not any("s3cret" in line for line in guarded.log)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        *(({"host": host}, 200) for host in ("localhost:1", "127.0.0.1", "[::1]:80", "LOCALHOST.", "models.example:8")),
        *(({"host": host}, 403) for host in ("evil.example", "localhost.evil.example", "a@localhost", "10.0.0.1", "[")),
        *(({"origin": origin}, 200) for origin in ("http://localhost:3000", "https://app.example", "tauri://x")),
        *(({"origin": origin}, 403) for origin in ("https://evil.example", "null", "http://127.0.0.1.evil.example")),
    ],
    ids=str,
)
def test_a_foreign_host_or_origin_is_refused_with_no_grant(guarded, headers, status):
    asked = httpx.get(f"{guarded.url}/api/tags", headers=KEY | headers)
    wish = {"origin": "http://localhost", "access-control-request-method": "POST"}
    preflight = httpx.options(f"{guarded.url}/api/chat", headers=wish | headers)
    assert (asked.status_code, preflight.status_code) == (status, status)
    assert asked.headers.get("access-control-allow-origin") == (headers.get("origin") if status == 200 else None)
    assert ("access-control-allow-origin" in preflight.headers) == (status == 200)


@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_body_is_refused_in_the_shape_of_its_api(daemon, route):
    def post(content):
        return httpx.post(daemon.url + route, content=content)

    large = json.dumps(body(route, "x" * 2**20)).encode()
    assert "1,048,576 bytes" in message_of(post(large), 413)
    assert "1,048,576 bytes" in message_of(post(iter([large])), 413)
    for content in (b"", b"[]", b"{", b'{"model": "\xff"}', b'{"model": "\\ud800"}', b'{"a": ' + b"[" * 100_000):
        assert "JSON object" in message_of(post(content), 400)
    assert "250,000 JSON values" in message_of(post(json.dumps({"other": [0] * 250_001})), 413)
    assert post(json.dumps(body(route, PROSE, other=",[{" * 100_000))).is_success
    assert "no GET" in message_of(httpx.get(daemon.url + route), 405)
    assert post(b"\xef\xbb\xbf" + json.dumps(body(route, PROSE), indent=1).replace("\n", "\r\n").encode()).is_success


@pytest.mark.parametrize("route", ROUTES)
def test_a_constraint_in_any_apis_spelling_is_enforced_or_refused(daemon, route):
    as_flag = {"type": "json_schema", "schema": FLAG}
    spellings = {"format": FLAG, "json_schema": FLAG, "guided_json": FLAG, "structured_outputs": {"json": FLAG}}
    spellings |= {"response_format": as_flag, "text": {"format": as_flag}, "extra_body": {"guided_json": FLAG}}
    calling = {"tools": [{"type": "function", "function": {"name": "ok"}}], "tool_choice": "required"}
    for fields in [calling, *({name: value} for name, value in spellings.items())]:
        reply = httpx.post(daemon.url + route, json=body(route, PROSE, **fields))
        assert "abcd" not in reply.text if reply.is_success else "not supported" in message_of(reply, 400)


@pytest.mark.parametrize("route", ROUTES[:3])
def test_a_token_limit_in_any_spelling_counts(daemon, route):
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"):
        assert '"zz"' in httpx.post(daemon.url + route, json=body(route, ENDLESS, **{name: 2})).text


@pytest.mark.parametrize("route", ROUTES)
def test_no_number_gives_a_500_or_a_reply_that_is_not_json(daemon, route):
    for name in ("frequency_penalty", "presence_penalty", "repeat_penalty", "temperature"):
        for number in ("-1e38", "1e-38", "1e999", "-1e6", "1e6"):
            fields = {name: "@", "max_tokens": 3, "num_predict": 3, "text": {"format": {"type": "text"}}}
            content = json.dumps(body(route, ENDLESS, **fields, options=fields)).replace('"@"', number)
            assert httpx.post(daemon.url + route, content=content).status_code in (200, 400)
    echoed = '{"input": "1", "temperature": 0, "text": {"format": {"type": "text", "x": 1e999}}}'
    assert '"x":null' in httpx.post(daemon.url + ROUTES[2], content=echoed).text


def test_a_base_url_with_no_v1_gets_a_hint(daemon):
    assert "/v1/chat/completions?" in message_of(httpx.post(f"{daemon.url}/chat/completions"), 404)


def test_an_answer_that_holds_a_line_break_stays_one_event(daemon):
    text = "a\u2028\n\ndata: [DONE]\u0085"
    content = body(ROUTES[0], PROSE, stream=True, guided_choice=[text])
    with httpx.stream("POST", daemon.url + ROUTES[0], json=content) as stream:
        *events, _ = (line.removeprefix("data: ") for line in stream.iter_lines() if line)
    assert "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events) == text


def test_requests_are_counted_and_logged_without_their_text(daemon):
    before = daemon.metrics()
    reply = httpx.post(daemon.url + ROUTES[0], json=body(ROUTES[0], f"private {PROSE}"))
    httpx.get(f"{daemon.url}/private")
    entry = daemon.wait_for("request ended", request_id=reply.headers["x-request-id"])
    assert (entry["outcome"], entry["completion_tokens"]) == ("stop", 3)
    daemon.wait_for("http", route="other", status=404)
    grown = {name: value - before.get(name, 0) for name, value in daemon.metrics().items()}
    assert grown["maskloop_http_requests_total", ROUTES[0], "200"] == grown["maskloop_answers_total", "stop"] == 1
    assert (grown["maskloop_tokens_total", "completion"], grown["maskloop_first_token_seconds_count"]) == (3, 1)
    assert all((name if isinstance(name, str) else name[0]).startswith("maskloop_") for name in grown)
    assert all("timestamp" in json.loads(line) and "private" not in line for line in daemon.log)


def test_sigterm_lets_streams_flow_for_the_grace_period_and_then_ends_them_with_an_error(endless):
    with daemons.running(endless, "--grace", "4") as daemon, ExitStack() as stack:

        def lines(route, **fields):
            content = body(route, ENDLESS, stream=True, **fields)
            return stack.enter_context(httpx.stream("POST", daemon.url + route, json=content, timeout=60)).iter_lines()

        cut, short = [lines(route) for route in ROUTES], lines(ROUTES[0], max_tokens=40)
        waiting = stack.enter_context(send(daemon, ROUTES[3], body(ROUTES[3], ENDLESS)))
        half = stack.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(daemon.url).port)))
        half.sendall(b"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert httpx.post(daemon.url + ROUTES[4], json=body(ROUTES[4], PROSE)).is_success
        daemon.process.send_signal(signal.SIGTERM)
        daemon.wait_for("draining")
        for refusal in (httpx.post(daemon.url + ROUTES[0], json={}), httpx.get(f"{daemon.url}/health")):
            assert ("shutting down" in message_of(refusal, 503), refusal.headers["retry-after"]) == (True, "1")
        assert "data: [DONE]" in list(short)
        for stream in cut:
            assert "closed before the answer ended" in [line for line in stream if line][-1]
        assert waiting.getresponse().status == 503
        assert daemon.process.wait(30) == 0
    assert {json.loads(line)["level"] for line in daemon.log} == {"info"}


def test_an_idle_daemon_exits_without_waiting_and_one_with_no_grammar_engine_says_so(talker, tmp_path):
    (tmp_path / "xgrammar.py").write_text("raise ImportError('broken')")
    with (
        daemons.running(talker, "--grace", "3600", env={"PYTHONPATH": str(tmp_path)}) as daemon,
        httpx.Client() as idle,
    ):
        for route, fields in ((ROUTES[0], {"response_format": AS_FLAG}), (ROUTES[3], {"format": FLAG})):
            refusal = idle.post(daemon.url + route, json=body(route, PROSE, stream=True, **fields))
            assert "xgrammar" in message_of(refusal, 501)
            assert "abcd" in idle.post(daemon.url + route, json=body(route, daemons.THINKS)).text
        daemon.process.send_signal(signal.SIGTERM)
        assert daemon.process.wait(30) == 0


def settings(*flags):
    serve.configure(parser := argparse.ArgumentParser())
    return Settings.read(vars(parser.parse_args(flags)))


def test_a_flag_wins_over_its_variable(monkeypatch):
    assert (settings().host, settings().port, settings().keys) == ("127.0.0.1", 11435, ())
    for name, value in {"PORT": "80", "ALIAS": "a, b", "MAX_BODY": "1KiB", "MODEL": "m", "HOST": ""}.items():
        monkeypatch.setenv(f"MASKLOOP_{name}", value)
    chosen = settings("--port", "81")
    assert (chosen.port, chosen.aliases, chosen.max_body, chosen.model) == (81, ("a", "b"), 1024, "m")
    assert chosen.host == "127.0.0.1"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PORT", "http"),
        ("PORT", "70000"),
        ("GRACE", "nan"),
        ("BACKEND", "cuda"),
        ("API_KEY", " "),
        ("MAX_BODY", "big"),
        ("ALLOW_ORIGIN", "app.example"),
        ("ALLOW_HOST", "*.corp"),
    ],
)
def test_a_bad_setting_is_named(run, monkeypatch, name, value):
    monkeypatch.setenv(f"MASKLOOP_{name}", value)
    status, _, errors = run(command=["serve"])
    assert (status, errors.startswith(f"maskloop: MASKLOOP_{name} ")) == (2, True)


def test_a_port_in_use_is_reported_before_the_model_is_looked_for(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = run("--model", "no/such", "--port", str(taken.getsockname()[1]), command=["serve"])
    assert (status, "already in use" in errors) == (2, True)


def test_quantize_has_a_variable_and_takes_only_its_two_widths(monkeypatch):
    monkeypatch.setenv("MASKLOOP_QUANTIZE", "4")
    assert (settings().quantize, settings("--quantize", "8").quantize) == (4, 8)
    monkeypatch.setenv("MASKLOOP_QUANTIZE", "6")
    with pytest.raises(ValueError, match="MASKLOOP_QUANTIZE must be 8 or 4, not '6'"):
        settings()


def test_the_backend_has_a_variable_and_the_context_is_left_to_the_runtime(monkeypatch):
    for name, value in {"BACKEND": "mlx", "CONTEXT": "for the runtime to refuse", "LOG_LEVEL": " DEBUG "}.items():
        monkeypatch.setenv(f"MASKLOOP_{name}", value)
    monkeypatch.setenv("maskloop_port", "1")
    chosen = settings()
    assert (chosen.backend, chosen.context, chosen.log_level, chosen.port) == ("mlx", None, "debug", 11435)
    chosen = settings("--backend", "cpu", "--context", "99", "--log-level", "", "--alias", "a,b", "--alias", "c")
    assert (chosen.backend, chosen.context, chosen.log_level, chosen.aliases) == ("cpu", 99, "info", ("a", "b", "c"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-requests", "0"], "--max-requests must be a number from 1 to 4096, not '0'"),
        (["--allow-host", "a, *.corp"], "--allow-host must be a host's name or address, or *, not '*.corp'"),
        (["--timeout", "nan"], "--timeout must be a number of seconds above 0, not 'nan'"),
        (["--api-key", "s3cret", "--api-key", ""], "--api-key is empty; give a key, or leave it out"),
    ],
)
def test_a_bad_flag_is_named_with_what_it_takes(flags, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        settings(*flags)


@pytest.mark.parametrize(("name", "value"), [("API_KEY", ""), ("API_KEYS", ""), ("API_KEYS", "s3cret, ")])
def test_an_empty_key_never_starts_an_open_daemon(monkeypatch, name, value):
    monkeypatch.setenv(f"MASKLOOP_{name}", value)
    with pytest.raises(ValueError, match=f"MASKLOOP_{name} is empty"):
        settings()
