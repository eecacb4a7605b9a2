"""Requests that schemathesis makes from the daemon's own OpenAPI document. Set EXAMPLES or PHASES to try more."""

import os
import subprocess
import sys

from tests.support import daemons, tiny


def test_no_request_gets_a_500_or_a_reply_that_the_document_does_not_admit(tmp_path):
    model = tiny.save(tmp_path / "model", settings=tiny.config("llama", max_position_embeddings=96))
    with daemons.running(model) as daemon:
        checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{daemon.url}/openapi.json", "--checks", checks]
        command += ["--phases", os.environ.get("PHASES", "fuzzing"), "--seed", "1", "--generation-database", "none"]
        command += ["--max-examples", os.environ.get("EXAMPLES", "25"), "--suppress-health-check", "all"]
        command += ["--request-timeout", "90"]  # It asks for 128 answers at once.
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout[-6000:] + run.stderr
        counts = daemon.metrics()
    assert sum(count for name, count in counts.items() if name[0] == "maskloop_answers_total") > 0
    assert not any('"level": "error"' in line for line in daemon.log)
