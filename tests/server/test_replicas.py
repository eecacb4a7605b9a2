"""Two daemons behind smg, started as docs/replicas.md says."""

import asyncio
import csv
import itertools
import json
import operator
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import httpx
import jsonschema
import pytest

import maskloop
from maskloop import limits
from tests.server.test_examples_of_clients import EXAMPLES
from tests.support import calls, daemons
from tests.support.batches import read_csv

CHAT = "/v1/chat/completions"
KEY = "shared-key"
AUTHORISED = {"authorization": f"Bearer {KEY}"}
HANG_SECONDS = 60
ROUTER = """
    --host 127.0.0.1 --prometheus-host 127.0.0.1 --policy round_robin --disable-tokenizer-autoload
    --health-check-interval-secs 2 --worker-startup-check-interval 1 --cb-timeout-duration-secs 5
"""
ROUTED = [
    "history",
    "sampling",
    "logprobs",
    "a schema's order",
    "a tag",
    "a quote",
    "a function",
    "no room",
    "the server's check",
]
"""The calls with something that a router could change: numbers, the order of keys, text, or an error."""


@dataclass
class Fleet:
    url: str
    model: str
    replicas: list[daemons.Daemon]

    def client(self):
        return httpx.AsyncClient(base_url=self.url, headers=AUTHORISED, timeout=None)

    def connect(self, **options):
        return maskloop.connect(self.url, **{"api_key": KEY} | options)

    def count(self, metric):
        return [replica.metrics(headers=AUTHORISED).get(metric, 0) for replica in self.replicas]

    def body(self, cue, **fields):
        return {"model": self.model, "messages": [{"role": "user", "content": cue}], "temperature": 0, **fields}

    async def busy_replica(self):
        """Waits for one to have a request in its batch."""
        while True:
            for replica in self.replicas:
                if (await metrics(replica))["maskloop_rows"]:
                    return replica


async def metrics(replica):
    return await asyncio.to_thread(replica.metrics, headers=AUTHORISED)


def free_ports(count):
    """smg can't take a free port by itself."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_for_both(url, router, log):
    deadline = time.monotonic() + HANG_SECONDS
    while router.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/readiness").json().get("healthy_workers") == 2:
                return
        time.sleep(0.05)
    pytest.fail(f"the router did not find both replicas:\n{log.read_text()}")


@contextmanager
def routed(replicas, log):
    """The URL of a router in front of two replicas."""
    port, metrics_port = map(str, free_ports(2))
    command = [sys.executable, "-m", "smg.launch_router", *ROUTER.split(), "--api-key", KEY]
    command += ["--port", port, "--prometheus-port", metrics_port, "--worker-urls", *(each.url for each in replicas)]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as router:
        try:
            wait_for_both(url := f"http://127.0.0.1:{port}", router, log)
            yield url
        finally:
            router.kill()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    # An endless answer must not fill its context while the test waits for other requests.
    model = daemons.save_model(folder / "model", context=1_000_000)
    with ExitStack() as stack:
        starting = [daemons.running(model, env={"MASKLOOP_API_KEY": KEY}, wait=False) for _ in range(2)]
        replicas = [stack.enter_context(each) for each in starting]
        url = stack.enter_context(routed([daemons.ready(each) for each in replicas], folder / "router.log"))
        yield Fleet(url, str(model), replicas)


def finishes(events):
    return [
        choice["finish_reason"] for event in events for choice in event.get("choices", ()) if choice["finish_reason"]
    ]


async def events_of(response):
    return [json.loads(line[6:]) async for line in response.aiter_lines() if line.startswith("data: {")]


async def succeeds(fleet, http, number, *, streamed):
    """False for a stream that says it broke. Anything else but a valid answer fails the test."""
    fields = {"id": {"const": number}, "code": {"type": "string", "pattern": "^[a-f]{12}$"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}
    response = await http.post(CHAT, json=fleet.body(daemons.PROSE, response_format=shape, stream=streamed))
    assert response.status_code == 200, response.text
    events = await events_of(response) if streamed else [response.json()]
    if streamed and "error" in events[-1]:
        return False
    assert finishes(events) == ["stop"]
    said = [event["choices"][0]["delta" if streamed else "message"] for event in events]
    jsonschema.validate(json.loads("".join(each.get("content", "") for each in said)), schema)
    return True


@pytest.mark.parametrize("streamed", [True, False])
async def test_a_client_that_leaves_the_router_cancels_its_request_on_the_replica(fleet, streamed):
    async with asyncio.timeout(HANG_SECONDS), fleet.client() as http:
        asking = asyncio.create_task(http.post(CHAT, json=fleet.body(daemons.ENDLESS, stream=streamed)))
        replica = await fleet.busy_replica()
        asking.cancel()
        await asyncio.to_thread(replica.wait_for, "http", route=CHAT, status=499)
        while (after := await metrics(replica))["maskloop_rows"]:
            pass
    assert after["maskloop_requests"] == after["maskloop_http_open_requests"] == 0
    assert ("maskloop_answers_total", "length") not in after


def test_a_connection_through_the_router_gives_what_a_runtime_gives(fleet):
    with fleet.connect() as remote, maskloop.load(fleet.model) as local:
        for name in ROUTED:
            call = (calls.ANSWERED | calls.REFUSED)[name]
            assert calls.every_way(remote, *call) == calls.every_way(local, *call), name
        there, here = (llm.classify(daemons.PROSE, ["abcd", "z"]) for llm in (remote, local))
        assert there.probabilities == pytest.approx(here.probabilities, abs=1e-4)  # Batching changes the rounding.
        assert remote.stats().context == local.stats().context


def test_a_connection_takes_the_models_short_name_and_needs_the_key(fleet):
    with fleet.connect(model="Model") as llm:
        assert llm.generate(daemons.PROSE).text == "abcd"
    with fleet.connect(api_key="wrong") as llm, pytest.raises(maskloop.UnavailableError, match="api_key"):
        llm.generate(daemons.PROSE)


def wait_until(holds):
    deadline = time.monotonic() + HANG_SECONDS
    while not holds():
        assert time.monotonic() < deadline


def leave_a_stream(llm, wait_for_it):
    with llm.stream(daemons.ENDLESS) as stream:
        next(stream)


def press_ctrl_c(llm, wait_for_it):
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        # A test run that was started in the background ignores the signal.
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        threads.submit(lambda: wait_for_it() or signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            llm.generate(daemons.ENDLESS)


def run_out_of_time(llm, wait_for_it):
    with pytest.raises(TimeoutError):
        llm.generate(daemons.ENDLESS, timeout=0.3)


def drop_a_bulk_call(llm, wait_for_it):
    assert next(llm.generate_many({"endless": daemons.ENDLESS, "short": daemons.PROSE}))[0] == "short"


def close_it(llm, wait_for_it):
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(llm.generate, daemons.ENDLESS)
        wait_for_it()
        llm.close()
    assert isinstance(waiting.exception(), maskloop.UnavailableError)


@pytest.mark.parametrize("leave", [leave_a_stream, press_ctrl_c, run_out_of_time, drop_a_bulk_call, close_it])
def test_a_call_that_its_caller_leaves_is_cancelled_on_the_replica(fleet, leave):
    with fleet.connect() as llm:
        leave(llm, lambda: wait_until(lambda: any(fleet.count("maskloop_rows"))))
        wait_until(lambda: not any(fleet.count("maskloop_requests")))


def test_the_dask_example_fills_every_row_through_both_replicas(fleet):
    before = fleet.count(("maskloop_tokens_total", "completion"))
    command, env = [sys.executable, EXAMPLES / "with_dask.py", fleet.url], os.environ | {"MASKLOOP_API_KEY": KEY}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    rows = list(csv.DictReader(done.stdout.splitlines(keepends=True)))
    assert [(row["quantity"].isdigit(), row["error"]) for row in rows] == [(True, "")] * 6
    assert (rows[0]["text"], rows[-1]["text"]) == ("Please send 3 lamps.", "Add 8 mugs to the order.")
    assert all(map(operator.gt, fleet.count(("maskloop_tokens_total", "completion")), before))


def test_a_batch_loses_no_row_when_one_of_two_replicas_is_killed(fleet, run, tmp_path, monkeypatch):
    monkeypatch.setenv("MASKLOOP_API_KEY", KEY)
    answers = {daemons.PROSE: "abcd", daemons.ENDLESS: "z" * 12}
    rows = [[f"{number:03}", list(answers)[number % 3 == 0]] for number in range(150)]
    (tmp_path / "in.csv").write_text("".join(f"{id_},{cue}\n" for id_, cue in [["id", "cue"], *rows]))
    records, at_the_kill = tmp_path / "out.csv.records.jsonl", []

    def kill_mid_run():
        wait_until(lambda: records.exists() and records.stat().st_size)
        wait_until(lambda: victim.metrics(headers=AUTHORISED)["maskloop_requests"] > 5)
        victim.process.kill()
        at_the_kill.append(records.read_text().count("\n"))

    with (
        daemons.running(fleet.model, env={"MASKLOOP_API_KEY": KEY}) as victim,
        routed([fleet.replicas[0], victim], tmp_path / "router.log") as url,
        ThreadPoolExecutor() as threads,
    ):
        killing = threads.submit(kill_mid_run)
        flags = ["--url", url, "--template", "{id}: {cue}", "--regex", "abcd|z{12}"]
        status, _, errors = run(*flags, "in.csv", "out.csv", command=["batch"])
        killing.result()
    assert status == 0, errors
    assert 0 < at_the_kill[0] < len(rows)
    filled = [[id_, cue, answer, error] for id_, cue, answer, _, error in read_csv(tmp_path / "out.csv")[1:]]
    assert filled == [[id_, cue, answers[cue], ""] for id_, cue in rows]
    assert KEY not in errors + records.read_text()


async def test_killing_a_replica_under_load_breaks_only_the_streams_that_it_had_begun_and_loses_no_row(
    fleet, monkeypatch
):
    monkeypatch.setattr(limits, "LEAST_IN_FLIGHT", 1)
    numbers, killed = itertools.count(), asyncio.Event()

    async def load(http, streamed):
        """How its requests went: those begun before the kill, and five begun after it."""
        before = []
        while not killed.is_set():
            before.append(await succeeds(fleet, http, next(numbers), streamed=streamed))
        return before, [await succeeds(fleet, http, next(numbers), streamed=streamed) for _ in range(5)]

    def fill():
        """The rows of a bulk call that lasts from before the kill until after it."""

        def prompts():
            for key in itertools.takewhile(lambda _: not killed.is_set(), itertools.count()):
                sent.append(key)
                yield key, daemons.ENDLESS

        with fleet.connect() as llm:
            return sorted((key, outcome.text) for key, outcome in llm.generate_many(prompts(), max_tokens=4))

    sent = []
    async with asyncio.timeout(HANG_SECONDS), fleet.client() as http, asyncio.TaskGroup() as tasks:
        doomed = tasks.create_task(http.post(CHAT, json=fleet.body(daemons.ENDLESS, stream=True)))
        victim = await fleet.busy_replica()
        clients = [tasks.create_task(load(http, streamed)) for streamed in (True, False) * 4]
        await asyncio.to_thread(victim.wait_for, "http", route=CHAT, status=200)
        rows = tasks.create_task(asyncio.to_thread(fill))
        # Only the bulk call can bring it more requests than the other clients have together.
        while (await metrics(victim))["maskloop_requests"] < len(clients) + 5:
            pass
        victim.process.kill()
        await asyncio.to_thread(victim.process.wait)
        fleet.replicas.remove(victim)
        killed.set()

    assert rows.result() == [(key, "z" * 4) for key in sent]
    events = await events_of(doomed.result())
    assert events[-1]["error"]["type"] == "stream_error"
    assert finishes(events) == []
    for before, after in (client.result() for client in clients):
        assert before.count(False) <= 1
        assert after == [True] * 5
