"""A real daemon with three models, under a budget that fits two."""

import asyncio
import json
import random
import re
import shutil
import signal
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import httpx
import ollama
import openai
import psutil
import pytest

import maskloop
from maskloop.engine.model import files
from tests.conftest import needs_linux
from tests.server.test_daemon import send
from tests.support import daemons, tiny

MIB = 2**20
LARGE = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 64}
NAMES = ["first", "second", "third"]
GREEDY = {"temperature": 0, "num_predict": 4}
ROOM = 24 * MIB
PATTERN = "[a-z]{12}"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Some 40 MiB each, so that the process's size shows them. Two end in the same name, and one has more tokens."""
    places = [tmp_path_factory.mktemp(name) / last for name, last in zip(NAMES, ["twin", "twin", "own"], strict=True)]
    kinds = zip(places, ["llama", "qwen3", "qwen2"], [(), ("<think>", "</think>"), ()], strict=True)
    return [
        tiny.save(place, tiny.model(kind, **shape), tiny.config(kind, **shape), added=added)
        for place, kind, added in kinds
        for shape in [LARGE | {"num_hidden_layers": 3}]
    ]


@pytest.fixture(scope="module")
def usable(folders):
    return 2 * max(files.find(folder).plan.weights.bytes for folder in folders) + ROOM


@pytest.fixture(scope="module")
def started(folders, usable):
    flags = ["--alias", "first", "--model", folders[1], "--alias", "second", "--context", "300"]
    flags += ["--model", folders[2], "--alias", "third", "--memory", int(usable / 0.85)]
    with daemons.running(folders[0], *map(str, flags)) as running:
        yield running


@pytest.fixture
def served(started):
    """The daemon, with no model loaded."""
    unload_all(started)
    return started


@pytest.fixture
def client(served):
    with ollama.Client(served.url) as opened:
        yield opened


def loaded(client):
    return [name for each in client.ps().models if (name := each.model.removesuffix(":latest")) in NAMES]


def unload_all(daemon):
    for name in NAMES:
        httpx.post(f"{daemon.url}/api/generate", json={"model": name, "keep_alive": 0})
    while daemon.metrics()["maskloop_budget_bytes"]:  # A model has a share until its memory is free.
        pass


def seconds_left(client):
    return (client.ps().models[0].expires_at - datetime.now(UTC)).total_seconds()


def test_listing_showing_counting_and_refusing_load_nothing(served, client, folders):
    names = [name for pair in zip(map(str, folders), NAMES, strict=True) for name in pair]
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused") as other:
        listed = other.models.list().data
    assert [(each.id, each.loaded) for each in listed] == [(name, False) for name in names]
    assert [each.max_model_len for each in listed[::2]] == [512, 300, 512]
    assert [each.model for each in client.list().models] == [f"{name}:latest" for name in names]
    assert [client.show(name).details.family for name in NAMES] == ["llama", "qwen3", "qwen2"]
    with maskloop.connect(served.url, "second") as llm:
        assert llm.count_tokens("abc", raw=True) == 3
    with pytest.raises(ollama.ResponseError, match="no room for an answer"):
        client.generate("second", "x" * 400)
    assert served.metrics()["maskloop_model_loads_total", str(folders[1])] == 0


def test_a_request_can_name_only_what_the_operator_did(served, client, folders, folder):
    for name in (str(folder), "HuggingFaceTB/SmolLM2-135M-Instruct", f"{folders[2]}/../own"):
        for ask in (client.generate, client.pull, client.show):
            with pytest.raises(ollama.ResponseError, match=r"not found.*404"):
                ask(name)
    with pytest.raises(ollama.ResponseError, match=re.escape(f"could be '{folders[0]}' or '{folders[1]}'")):
        client.generate("twin")
    assert loaded(client) == []
    client.generate("OWN:latest")
    assert httpx.post(f"{served.url}/api/generate", json={}).json()["model"] == str(folders[0])
    assert loaded(client) == ["first", "third"]


def test_keep_alive_decides_how_long_a_model_stays(served, client, folders):
    first, second = (client.generate("third", "go", options=GREEDY) for _ in range(2))
    assert (first.total_duration > first.load_duration > 0, second.load_duration) == (True, 0)
    assert 200 < seconds_left(client) <= 300
    client.chat("third", keep_alive="1h30m")
    client.generate("third", "go", options=GREEDY)
    assert 5000 < seconds_left(client) <= 5400
    client.generate("third", keep_alive=-1)
    assert seconds_left(client) > 50 * 365 * 86_400
    assert client.generate("third", "go", options=GREEDY, keep_alive=0).response == first.response
    assert loaded(client) == []
    reply = httpx.post(f"{served.url}/api/generate", json={"model": "second", "keep_alive": 0.05})
    served.wait_for("http", request_id=reply.headers["x-request-id"])
    served.wait_for("model unloaded", model=str(folders[1]), reason="it is idle")
    with pytest.raises(ollama.ResponseError, match=r'"keep_alive" must be a number of seconds.*"5 days".*400'):
        client.generate("third", keep_alive="5 days")


def test_a_model_whose_files_have_gone_or_changed_fails_alone_until_they_are_back(client, folders, tmp_path):
    for name in NAMES[:2]:
        client.generate(name)
    weights = folders[2] / "model.safetensors"
    shutil.move(weights, kept := tmp_path / "kept")
    with pytest.raises(ollama.ResponseError, match=r"its model.safetensors has gone.*500"):
        client.generate("third", "go")
    shutil.copy(folders[0] / "model.safetensors", weights)
    with pytest.raises(ollama.ResponseError, match="its files have changed"):
        client.generate("third")
    assert loaded(client) == NAMES[:2]
    shutil.copy(kept, weights)
    assert client.generate("third", "go", options=GREEDY).done


@contextmanager
def watching(process):
    """Gives a list that fills with the process's size."""
    sizes, stop = [], threading.Event()

    def watch():
        while not stop.wait(0.002):
            sizes.append(process.memory_info().rss)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield sizes
    finally:
        stop.set()
        thread.join()


@needs_linux
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_mixed_and_cancelled_requests_are_all_answered_inside_the_budget(served, folders, usable, shared_workers):
    asks = [(name, prompt, regex) for name in NAMES for prompt in ("a", "b" * 60) for regex in (None, PATTERN)]
    expected = {}
    for name, folder in zip(NAMES, folders, strict=True):
        async with maskloop.Runtime.open(folder) as alone:
            for ask in (ask for ask in asks if ask[0] == name):
                output = ask[2] and maskloop.Regex(ask[2])
                expected[ask] = (await alone.generate(ask[1], output=output, raw=True, max_tokens=16)).text

    async def answered(ask, *, leaves):
        name, prompt, regex = ask
        options = {"temperature": 0, "max_tokens": 16, "stream": True, "extra_body": {"guided_regex": regex}}
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(leaves),
                await remote.completions.create(model=name, prompt=prompt, **options) as stream,
            ):
                assert "".join([chunk.choices[0].text async for chunk in stream]) == expected[ask]
                return True
        return False

    async def ask_in_turn(rng):
        for _ in range(4):
            leaves = rng.choice([None, None, rng.uniform(0, 0.2)])
            assert await answered(rng.choice(asks), leaves=leaves) or leaves is not None

    process = psutil.Process(served.process.pid)
    async with openai.AsyncOpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as remote:
        for ask in asks[1::4]:  # The first use of a model imports code and starts threads.
            await answered(ask, leaves=None)
            unload_all(served)
        empty, before = process.memory_info().rss, served.metrics()
        with watching(process) as sizes:
            await asyncio.gather(*(ask_in_turn(random.Random(seed)) for seed in range(6)))
    assert usable - ROOM - 8 * MIB < max(sizes) - empty < usable
    unload_all(served)
    assert process.memory_info().rss - empty < ROOM  # The C library keeps a little for its threads.
    after = served.metrics()
    assert all(after[key := ("maskloop_model_loads_total", str(each))] > before[key] for each in folders)
    assert not [line for line in served.log if "an actor failed" in line or "unexpectedly" in line]


def test_each_model_has_its_own_metrics_and_log_lines(served, folders):
    with maskloop.connect(served.url, "third") as llm:
        before = served.metrics()
        result = llm.generate("go", output=maskloop.Regex(PATTERN))
    after, name = served.metrics(), str(folders[2])
    key = "maskloop_model_tokens_total", "completion", name
    assert after[key] - before.get(key, 0) == result.usage.completion_tokens
    assert [after["maskloop_model_loaded", str(each)] for each in folders] == [0, 0, 1]
    assert after["maskloop_budget_bytes"] == after["maskloop_model_budget_bytes", name] > ROOM
    served.wait_for("request ended", model=name, completion_tokens=result.usage.completion_tokens)


STUCK_LOAD = """
import os, sys, threading

def hold(event, _):
    if event == "open" and threading.current_thread().name == "maskloop-model" and os.path.exists({hold!r}):
        threading.main_thread().join()

sys.addaudithook(hold)
"""
"""Once the file `hold` exists, a load goes on only as the program exits."""


def test_stopping_during_a_load_ends_its_request_with_an_error(folder, talker, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STUCK_LOAD.format(hold=str(tmp_path / "hold")))
    flags, env = ["--model", str(talker), "--grace", "0"], {"PYTHONPATH": f"{tmp_path}:{maskloop.__path__[0]}/.."}
    with daemons.running(folder, *flags, env=env) as daemon:
        (tmp_path / "hold").touch()
        with send(daemon, "/api/generate", {"prompt": "go"}) as connection:
            daemon.wait_for("model loading")
            daemon.process.send_signal(signal.SIGTERM)
            reply = connection.getresponse()
            assert (reply.status, "closed" in json.load(reply)["error"]) == (503, True)
        assert daemon.process.wait(60) == 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("tokenizer.json", "the tokenizer of model"),
        ("config.json", "has no config.json"),
        ("model.safetensors", "has no"),
    ],
)
def test_a_wrong_model_is_reported_at_the_start_wherever_it_comes(run, folder, tmp_path, monkeypatch, fault, message):
    monkeypatch.setattr("maskloop.server.daemon._prepare_libraries", lambda: None)
    monkeypatch.setattr("maskloop.server.monitoring.configure_logs", lambda _: None)
    broken = tiny.save(tmp_path / "broken") / fault
    broken.write_text("{") if fault == "tokenizer.json" else broken.unlink()
    status, _, errors = run("--model", str(folder), "--model", str(broken.parent), "--port", "0", command=["serve"])
    assert (status, message in errors, str(broken.parent) in errors) == (2, True, True)
