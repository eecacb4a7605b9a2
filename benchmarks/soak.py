"""Many clients use a daemon on the tests' tiny model, and a third of their requests are abandoned.

Requests cover all five routes that generate, streamed and not. Each has a schema, a regex, a tool, a bad schema or
nothing, and some think first. jsonschema and `re` judge the answers. The run has ten rounds; after each, the daemon
must come to rest, and is measured. A request depends only on its number, which a fault's report gives.

Then a daemon on a trained model serves ordinary traffic while the heavy loads of `loads.py` are mixed in.

It exits with 1 on an invalid success, a hang, a 5xx, a wrong refusal, an error in the log, anything left in the
runtime, an unclean exit, memory, threads or files that don't level off, or a heavy load that harms other callers.
"""

import argparse
import asyncio
import json
import random
import re
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import httpx
import jsonschema
import psutil

from maskloop import limits

sys.path.insert(0, str(Path(__file__).parent.parent))
import loads

from tests.support import daemons, tiny

MIB = 2**20
ROUNDS = 10
HANG_SECONDS = 120
REST_SECONDS = 5
"""For the runtime to empty once its clients have gone."""
SLACK = {"memory": 12, "threads": 2, "files": 2}
"""How far the last three rounds may lie above earlier ones. Memory is in MiB, without the bounded grammar cache."""
GAUGES = ["http_open_requests", "requests", "rows", "waiting", "compiles", "cache_bytes"]

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
OLLAMA_CHAT, OLLAMA_GENERATE = "/api/chat", "/api/generate"
KINDS = {
    CHAT: ["tool", "regex"],
    COMPLETIONS: ["regex"],
    RESPONSES: ["tool"],
    OLLAMA_CHAT: ["tool"],
    OLLAMA_GENERATE: [],
}
"""Beside those that every route takes."""
COMMON_KINDS = ["new schema"] * 4 + ["known schema", "known schema", "bad schema", "prose"]
WAYS_TO_LEAVE = ["in the upload", "at once", "at a random time", "at a random time", "in the answer", "in the answer"]

FIELDS = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -5, "maximum": 300},
    {"type": "string", "minLength": 2, "maxLength": 6},
    {"type": "string", "pattern": "^[a-f]{2}-[0-9]{2}$"},
    {"enum": ["é", 'a"b', None, 1.5]},
    {"type": "array", "items": {"enum": [1, 2]}, "minItems": 1, "maxItems": 3},
    {"anyOf": [{"type": "null"}, {"type": "object", "properties": {"x": {"const": 1}}, "required": ["x"]}]},
]
BAD_SCHEMAS = [
    {"enum": []},
    {"type": "word"},
    {"$ref": "#/$defs/absent"},
    {"type": "string", "pattern": "("},
    {"type": "integer", "minimum": 2, "maximum": 1},
]


@dataclass(frozen=True)
class Request:
    number: int
    route: str
    kind: str
    rule: dict | str | None
    """A schema, for the answer or the tool's arguments, or a regex."""
    streamed: bool
    thinks: bool
    leaves: str | None
    endless: bool
    """Some that are abandoned would otherwise run for a long time."""

    def __str__(self):
        return f"request {self.number} ({self.route}, {self.kind}, {'streamed' if self.streamed else 'whole'})"


@dataclass
class Answer:
    text: str = ""
    thinking: str = ""
    calls: list = field(default_factory=list)
    """Each as its name and the text of its arguments."""
    finish: str | None = None
    error: object = None


class Sample(NamedTuple):
    memory: float
    """The daemon's resident set and what its workers hold alone, less the grammar cache, in MiB."""
    cache: float
    processes: int
    threads: int
    files: int


def record(number):
    """The number is in it, so that the answer to another request is invalid."""
    fields = {"id": {"const": number}} | dict(zip("ab", random.Random(number).sample(FIELDS, 2), strict=True))
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def planned(number):
    chance = random.Random(f"request {number}")
    route = chance.choice(list(KINDS))
    kind = chance.choice(COMMON_KINDS + KINDS[route] * 2)
    rule = {
        "new schema": record(number) | {"title": f"{number:07} " * 12_000},  # So large that the cache fills early.
        "known schema": record(number % 8),
        "bad schema": chance.choice(BAD_SCHEMAS) | {"title": str(number)},
        "tool": record(number),
        "regex": f"{number}:[a-c]{{2,9}}",
    }.get(kind)
    leaves = chance.choice(WAYS_TO_LEAVE) if number % 3 == 0 else None
    streamed = leaves == "in the answer" or chance.random() < (0.25 if leaves else 0.5)
    thinks = route != COMPLETIONS and chance.random() < 0.2
    endless = bool(leaves) and kind == "prose"
    return Request(number, route, kind, rule, streamed, thinks and not endless, leaves, endless)


def body_of(request):
    cue = daemons.THINKS if request.thinks else daemons.CALLS if request.kind == "tool" else daemons.PROSE
    prompt = f"{request.number} {'ab' * (request.number % 40)} {daemons.ENDLESS if request.endless else cue}"
    messages, most = [{"role": "user", "content": prompt}], 1500 if request.endless else 200
    schema = request.rule if request.kind.endswith("schema") else None
    named = {"type": "json_schema", "name": "record", "schema": schema}
    function = {"name": "note", "parameters": request.rule}

    body = {"stream": request.streamed}
    if request.kind == "tool":
        tool = function if request.route == RESPONSES else {"function": function}
        body |= {"tools": [{"type": "function", **tool}], "tool_choice": "required"}
    if request.kind == "regex":
        body["structured_outputs"] = {"regex": request.rule}
    if request.route in (OLLAMA_CHAT, OLLAMA_GENERATE):
        body |= {"messages": messages} if request.route == OLLAMA_CHAT else {"prompt": prompt}
        options = {"num_predict": most, "seed": request.number}
        return body | {"format": schema, "think": request.thinks, "options": options}
    body["seed"], effort = request.number, "low" if request.thinks else "none"
    if request.route == RESPONSES:
        body |= {"input": prompt, "max_output_tokens": most, "reasoning": {"effort": effort}}
        return body | {"text": schema and {"format": named}}
    body |= {"messages": messages, "reasoning_effort": effort} if request.route == CHAT else {"prompt": prompt}
    return body | {"max_tokens": most, "response_format": schema and {"type": "json_schema", "json_schema": named}}


def read_choices(answer, event):
    (choice,) = event["choices"]
    said = choice.get("message") or choice.get("delta") or {}
    answer.text += choice.get("text") or said.get("content") or ""
    answer.thinking += said.get("reasoning", "")
    for call in said.get("tool_calls", ()):
        if "id" in call:
            answer.calls.append([call["function"]["name"], ""])
        answer.calls[call.get("index", -1)][1] += call["function"]["arguments"]
    answer.finish = choice["finish_reason"] or answer.finish


def read_response(answer, event):
    """A stream's answer is built from its deltas, as a client would show it."""
    match event:
        case {"type": "response.output_text.delta"}:
            answer.text += event["delta"]
        case {"type": "response.reasoning_text.delta"}:
            answer.thinking += event["delta"]
        case {"type": "response.output_item.added", "item": {"type": "function_call", "name": name}}:
            answer.calls.append([name, ""])
        case {"type": "response.function_call_arguments.delta"}:
            answer.calls[-1][1] += event["delta"]
        case {"object": "response", "output": items}:
            parts = [part for item in items for part in item.get("content", ())]
            answer.text = "".join(part["text"] for part in parts if part["type"] == "output_text")
            answer.thinking = "".join(part["text"] for part in parts if part["type"] == "reasoning_text")
            answer.calls = [[item["name"], item["arguments"]] for item in items if item["type"] == "function_call"]
    answer.finish = {"completed": "stop", "incomplete": "length"}.get(event.get("response", event).get("status"))


def read_ollama(answer, event):
    said = event.get("message", event)
    answer.text += said.get("content") or said.get("response") or ""
    answer.thinking += said.get("thinking", "")
    for call in said.get("tool_calls", ()):
        answer.calls.append([call["function"]["name"], json.dumps(call["function"]["arguments"])])
    answer.finish = event.get("done_reason")


READERS = {CHAT: read_choices, COMPLETIONS: read_choices, RESPONSES: read_response}


def is_valid(request, answer):
    if answer.thinking != ("xEND!" if request.thinks else ""):
        return False
    if request.kind == "tool":
        return bool(answer.calls) and all(name == "note" and fits(text, request.rule) for name, text in answer.calls)
    if answer.calls:
        return False
    if request.kind.endswith("schema"):
        return fits(answer.text, request.rule)
    return bool(re.fullmatch(request.rule or "abcd|z+", answer.text))


def fits(text, schema):
    try:
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
    except ValueError:
        return False


class LeftError(Exception):
    """The client goes away."""


class Soak:
    def __init__(self, daemon, outcomes, faults):
        self.daemon = daemon
        self.outcomes = outcomes
        self.faults = faults
        self._tls = ssl.create_default_context()  # Unused, but each client would take long to make its own.

    async def client(self, numbers):
        async with httpx.AsyncClient(base_url=self.daemon.url, timeout=None, verify=self._tls, trust_env=False) as http:
            for number in numbers:
                request = planned(number)
                try:
                    async with asyncio.timeout(HANG_SECONDS):
                        self.judge(request, *await self.ask(http, request))
                except LeftError:
                    self.outcomes[f"left {request.leaves}"] += 1
                except TimeoutError:
                    self.faults["hangs"].append(str(request))
                    return
                except (httpx.HTTPError, ValueError, LookupError) as error:
                    self.faults["broken replies"].append(f"{request}: {error!r}")

    async def ask(self, http, request):
        """Raises `LeftError` if it leaves before the answer has ended."""
        chance, body = random.Random(f"leaving {request.number}"), json.dumps(body_of(request)).encode()
        if request.leaves in ("in the upload", "at once"):
            _, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
            writer.write(f"POST {request.route} HTTP/1.1\r\nhost: localhost\r\n".encode())
            writer.write(f"content-length: {len(body)}\r\n\r\n".encode())
            writer.write(body if request.leaves == "at once" else body[: chance.randrange(len(body))])
            writer.close()
            with suppress(ConnectionError):
                await writer.wait_closed()
            raise LeftError
        seconds = 10 ** chance.uniform(-2.5, 0.3) if request.leaves == "at a random time" else None
        events = chance.randint(1, 6) if request.leaves == "in the answer" else None
        try:
            async with asyncio.timeout(seconds), http.stream("POST", request.route, content=body) as response:
                return response.status_code, await self.read(request, response, events)
        except TimeoutError:
            raise LeftError from None

    async def read(self, request, response, leave_after):
        answer, seen = Answer(), 0
        async for line in response.aiter_lines():
            if not (line := line.removeprefix("data: ")).startswith("{"):
                continue
            if (event := json.loads(line)).get("error"):
                answer.error = event["error"]
                continue
            READERS.get(request.route, read_ollama)(answer, event)
            if (seen := seen + 1) == leave_after and not answer.finish:
                raise LeftError
        return answer

    def judge(self, request, status, answer):
        if request.kind == "bad schema" and status == 400 and answer.error:
            self.outcomes["refused, rightly"] += 1
        elif status != 200 or answer.error:
            self.faults["5xx" if status >= 500 else "wrong errors"].append(f"{request}: {status} {answer.error}")
        elif answer.finish is None:
            self.faults["broken replies"].append(f"{request}: it has no end: {answer}")
        elif request.endless and answer.finish == "length":
            self.outcomes["cut at the limit"] += 1
        elif request.kind == "bad schema" or answer.finish == "length" or not is_valid(request, answer):
            self.faults["invalid successes"].append(f"{request}: {answer}")
        else:
            self.outcomes[f"valid: {request.kind}"] += 1
            self.outcomes["(of those, after thinking)"] += request.thinks

    def rest(self):
        """Waits for the runtime to empty and for spare workers to end, and measures what remains."""
        deadline = time.monotonic() + REST_SECONDS
        while True:
            metrics = self.daemon.metrics()
            left = {name: value for name in GAUGES if (value := metrics[f"maskloop_{name}"])}
            if not left or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        if left:
            self.faults["left in the runtime"].append(str(left))
        time.sleep(limits.IDLE_SECONDS + 1)
        return measure(psutil.Process(self.daemon.process.pid), metrics["maskloop_grammar_cache_bytes"])

    def check_level(self, samples):
        for name, slack in SLACK.items():
            values = [getattr(sample, name) for sample in samples]
            # Each idle worker has threads and files, and how many are kept varies from round to round.
            middle = statistics.median(values[3:6]) if name == "memory" else max(values[:6])
            end = statistics.median(values[-3:])
            if end > middle + slack:
                self.faults["growth"].append(f"{name} went from {middle:.0f} to {end:.0f}")
        if (cache := max(sample.cache for sample in samples)) > limits.GRAMMAR_CACHE_BYTES / MIB:
            self.faults["growth"].append(f"the grammar cache reached {cache:.0f} MiB")

    def stop(self):
        process, workers = self.daemon.process, []
        with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
            workers = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            process.wait(limits.GRACE_SECONDS)
        if process.returncode != 0:
            self.faults["unclean exit"].append(f"its status after SIGTERM is {process.returncode}")
        for worker in psutil.wait_procs(workers, timeout=REST_SECONDS)[1]:
            self.faults["unclean exit"].append(f"process {worker.pid} outlived it")

    def check_log(self):
        """It also has the 5xx that came in mid-stream, or that no client stayed for."""
        for line in self.daemon.log:
            entry = json.loads(line) if line.startswith("{") else {"level": "error"}
            if entry.get("event") == "http" and entry["status"] >= 500:
                self.faults["5xx"].append(line.strip())
            elif entry["level"] in ("error", "critical"):
                self.faults["errors in the log"].append(line.strip())


def measure(daemon, cache):
    memory, processes, threads, files = daemon.memory_info().rss, 1, daemon.num_threads(), daemon.num_fds()
    for worker in daemon.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            memory += worker.memory_full_info().uss
            processes, threads, files = processes + 1, threads + worker.num_threads(), files + worker.num_fds()
    return Sample((memory - cache) / MIB, cache / MIB, processes, threads, files)


async def run(soak, requests, clients):
    print("requests  memory MiB  less the cache  processes  threads  files  seconds")
    started, samples = time.monotonic(), []
    for index in range(ROUNDS):
        numbers = iter(range(requests * index // ROUNDS, done := requests * (index + 1) // ROUNDS))
        await asyncio.gather(*(soak.client(numbers) for _ in range(clients)))
        if "hangs" in soak.faults or soak.daemon.process.poll() is not None:
            return
        samples.append(sample := await asyncio.to_thread(soak.rest))
        row = f"{done:8}  {sample.memory + sample.cache:10.0f}  {sample.memory:14.0f}  {sample.processes:9}"
        print(f"{row}  {sample.threads:7}  {sample.files:5}  {time.monotonic() - started:7.0f}", flush=True)
    soak.check_level(samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--model", help="for the heavy loads; default: the tests' trained model")
    parser.add_argument("--memory", default="1.5GiB", help="for the heavy loads")
    parser.add_argument("--loads", nargs="*", choices=loads.LOADS, default=list(loads.LOADS))
    arguments = parser.parse_args()

    outcomes, faults = Counter(), defaultdict(list)
    if arguments.requests:
        with (
            tempfile.TemporaryDirectory() as folder,
            daemons.running(daemons.save_model(Path(folder)), torch=True) as daemon,
        ):
            soak = Soak(daemon, outcomes, faults)
            asyncio.run(run(soak, arguments.requests, arguments.clients))
            soak.stop()
        soak.check_log()
    if arguments.loads:
        model = arguments.model or tiny.real_model()
        with daemons.running(model, "--memory", arguments.memory, torch=True) as daemon:
            soak = Soak(daemon, outcomes, faults)
            asyncio.run(loads.run(daemon, model, arguments.loads, faults))
            soak.rest()
            soak.stop()
        soak.check_log()

    print()
    for outcome, count in sorted(outcomes.items(), reverse=True):
        print(f"{count:8,}  {outcome}")
    for kind, found in faults.items():
        print(f"\nFAILED, {kind}: {len(found):,}", *(f"  {fault:.600}" for fault in found[:5]), sep="\n")
    if not faults:
        print("\nno faults")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
