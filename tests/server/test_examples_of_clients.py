"""The frameworks' examples, run as a user runs them, against a daemon on the tiny model."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = {path.stem.removeprefix("with_") for path in EXAMPLES.glob("with_*.py")} - {"dask"}
"""Dask's example needs a router, so test_replicas.py runs it."""
THEIR_SETTINGS = ("OPENAI_", "OLLAMA_", "LANGCHAIN_", "LANGSMITH_")
ROUTES = {
    "instructor": ["/v1/chat/completions"],
    "pydantic_ai": ["/v1/responses"],
    "langchain": ["/v1/chat/completions", "/api/chat"],
}


@pytest.mark.parametrize("name", sorted(NAMES))
def test_a_framework_gets_its_type_from_one_request(daemon, name):
    def posts():
        counts = {key[1:]: count for key, count in daemon.metrics().items() if key[0] == "maskloop_http_requests_total"}
        return Counter({key: count for key, count in counts.items() if key[0] not in ("/metrics", "/v1/models")})

    env = {key: value for key, value in os.environ.items() if not key.startswith(THEIR_SETTINGS)}
    env |= {"OPENAI_BASE_URL": f"{daemon.url}/v1", "OLLAMA_HOST": daemon.url}
    before, routes = posts(), ROUTES[name]
    done = subprocess.run(
        [sys.executable, EXAMPLES / f"with_{name}.py"], env=env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(r"(Order\(item=.+, quantity=-?\d+\)\n)" * len(routes), done.stdout)
    assert posts() - before == {(route, "200"): 1 for route in routes}
