"""llama-server as a contender. The client is the standard library's, since its time comes from the model's cores."""

import asyncio
import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from urllib.parse import urlsplit

from comparison import machine
from comparison.records import Answer, UnfairError

GREEDY = {"temperature": 0, "top_k": 1, "samplers": ["top_k"]}
"""The shortest chain of samplers. It also leaves out any penalty that the server has by default."""


class Llama:
    def __init__(self, url, streamed):
        self._address = urlsplit(url)
        self._streamed = streamed
        self._grammars = {}
        try:
            self.props = self._json("/props")
        except OSError as error:
            raise UnfairError(f"no llama-server answers at {url}: {error}") from None
        self.weight_bytes = self._json("/v1/models")["data"][0]["meta"]["size"]
        self._slots = self.props["total_slots"]
        self._threads = ThreadPoolExecutor(self._slots)
        self.pid = machine.listener(self._address.hostname, self._address.port)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        self._threads.shutdown(cancel_futures=True)

    async def prepare(self, primer, requests, clients):
        """Empties the slots of earlier cells and runs, then gives each client's slot the system prompt.

        Each slot computes a prefix for itself, once, so this is the state of a server that has run for a while.
        """
        if clients > self._slots:
            raise UnfairError(
                f"llama-server has {self._slots} slots for {clients} clients; start it with -np {clients}"
            )
        spare = {"prompt": primer.prompt[:1], "n_predict": 1, "cache_prompt": False, **GREEDY}
        for request in [primer, *requests]:
            if request.schema is not None and (key := json.dumps(request.schema)) not in self._grammars:
                reply = self._json("/completion", {**spare, "json_schema": request.schema})
                self._grammars[key] = fixed_layout(reply["generation_settings"]["grammar"])
        for slot in range(self._slots):
            self._json("/completion", {**spare, "id_slot": slot})
        priming = {"prompt": primer.prompt, "n_predict": 1, **GREEDY}
        self._json("/completion", {**priming, "id_slot": 0})
        with suppress(UnfairError):  # Copying only saves time, and needs --slot-save-path.
            for slot in range(clients):
                self._json(f"/slots/{slot}?action={'restore' if slot else 'save'}", {"filename": "maskloop-primer"})
        for slot in range(1, clients):
            self._json("/completion", {**priming, "id_slot": slot})

    def passes(self):
        if not self.props.get("endpoint_metrics"):
            return None
        with self._call("/metrics") as (response, _):
            return int(float(re.search(rb"^llamacpp:n_decode_total (\S+)", response.read(), re.MULTILINE)[1]))

    async def answer(self, request):
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._answer, request)

    def _answer(self, request):
        body = {"prompt": request.prompt, "n_predict": request.max_tokens, "cache_prompt": True, **GREEDY}
        if request.schema is not None:
            body["grammar"] = self._grammars[json.dumps(request.schema)]
        started, first = time.perf_counter(), None
        with self._call("/completion", {**body, "stream": self._streamed}) as (response, channel):
            head = b""
            if self._streamed:
                while (head := response.readline()) and not head.startswith(b"data: "):
                    pass
                first = time.perf_counter() - started
                # Sleep until the server closes. Waking for each token would interrupt one of its threads.
                channel.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 2**16)
            raw = head + response.read()
        seconds = time.perf_counter() - started
        events = re.findall(rb"^data: (.*)", raw, re.MULTILINE) if self._streamed else [raw]
        events = [json.loads(event) for event in events]
        last = events[-1]
        if "error" in last or last["truncated"] or last["tokens_evaluated"] != len(request.prompt):
            raise UnfairError(f"llama-server did not answer in full: {last.get('error', 'give it more context')}")
        return Answer(
            text="".join(event["content"] for event in events),
            first_token=first,
            seconds=seconds,
            sampled=last["tokens_predicted"],
            passes=last["tokens_predicted"] - last["timings"].get("draft_n_accepted", 0),
            cached=last["timings"]["cache_n"],
        )

    def _json(self, path, body=None):
        with self._call(path, body) as (response, _):
            return json.load(response)

    @contextmanager
    def _call(self, path, body=None):
        with closing(HTTPConnection(self._address.netloc, timeout=600)) as connection:
            method, payload = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
            connection.request(method, path, payload, {"Content-Type": "application/json", "Connection": "close"})
            channel, response = connection.sock, connection.getresponse()
            if response.status != 200:
                raise UnfairError(f"llama-server answered {path} with {response.status}: {response.read().decode()}")
            with response:
                yield response, channel


def fixed_layout(grammar):
    """llama.cpp's own grammar for a schema, with one space after a colon or a comma and none elsewhere.

    Its `json_schema` field lets the model indent, which would cost it tokens that the others don't pay for.
    """
    grammar, found = re.subn(r"^space ::=.*", 'space ::= ""', grammar, flags=re.MULTILINE)
    if not found:
        raise UnfairError("this llama-server's grammars have no `space` rule, so its JSON layout can't be matched")
    return re.sub(r'"([:,])" space\b', r'"\1 "', grammar)
