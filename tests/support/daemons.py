"""Starts real daemons, and the tiny model that most of their tests serve."""

import itertools
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support import tiny
from tests.support.processes import MASKLOOP
from tests.support.tiny import EOS, token

THINK, END_THINK, CALL, END_CALL = range(tiny.EXTRA, tiny.EXTRA + 4)
PROSE, ENDLESS, THINKS, CALLS = "1234"
"""The model does what the last character of its prompt says, as far as a grammar lets it."""

TEMPLATE = (
    "{% if tools %}<turn>tools:{{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
    "<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>{% if not enable_thinking %}<think></think>{% endif %}"
    "{{ messages[-1].content[-1:] }}{% endif %}"
)


def save_model(folder, context=2048):
    """A model that thinks and calls tools as Qwen3 does. Its prose is "abcd", and its thinking "xEND!"."""
    chains = [
        [PROSE, "ab", "cd", EOS],
        [ENDLESS, "z", "z"],
        [THINKS, THINK, "xEN", "D!", END_THINK, "ab"],
        [CALLS, CALL],
    ]
    ids = [[step if isinstance(step, int) else token(step) for step in chain] for chain in chains]
    after = {pair: 30 for chain in ids for pair in itertools.pairwise(chain)}
    after |= {(token("\n"), END_CALL): 20, (token("\n"), CALL): 28, (END_CALL, token("\n")): 30, (END_CALL, EOS): 35}
    closers = {token('"'): 6, token("}"): 5, token("]"): 5, token("tr"): 4, token("7"): 3, END_CALL: 1, EOS: 1}
    closers[token("{")] = 0.5
    added = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    tiny.save_scripted(folder, [], logits=closers, after=after, template=TEMPLATE, added=added)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"max_position_embeddings": context}))
    return folder


@dataclass
class Daemon:
    process: subprocess.Popen
    log: list[str]
    """Its standard error so far, a line at a time."""
    _lines: SimpleQueue
    url: str = ""

    def wait_for(self, event, **fields):
        """The next such entry of its log."""
        while line := self._lines.get(timeout=120):
            entry = json.loads(line) if line.startswith("{") else {}
            if entry.items() >= {"event": event, **fields}.items():
                return entry
        raise AssertionError(f"the daemon ended before it logged {event!r}:\n{''.join(self.log[-20:])}")

    def metrics(self, **options):
        """By name, and then by the values of its labels if it has any."""
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics", **options).text)
        samples = (sample for family in families for sample in family.samples)
        return {(each.name, *each.labels.values()) if each.labels else each.name: each.value for each in samples}


@contextmanager
def running(model, *flags, env=None, wait=True, torch=False):
    """A daemon on a free port of loopback. Unless `wait`, call `ready` before using it.

    With `torch` it starts more slowly, but has all that a user's has in memory.
    """
    program = [sys.executable, "-m", "maskloop"] if torch else MASKLOOP
    command = [*program, "serve", "--model", str(model), "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | (env or {})) as process:
        daemon = Daemon(process, [], SimpleQueue())

        def read():
            for line in process.stderr:
                daemon.log.append(line)
                daemon._lines.put(line)
            daemon._lines.put("")

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        try:
            yield ready(daemon) if wait else daemon
        finally:
            process.kill()
            reader.join()


def ready(daemon):
    daemon.url = daemon.wait_for("listening")["url"]
    return daemon
