"""What a first answer imports, and what a program may still import beside it. Each test has a fresh interpreter."""

import json
import subprocess
import sys

import psutil
import pytest

from maskloop.cli import flags, main
from maskloop.grammar.protocol import BYTES
from maskloop.grammar.workers.pool import Pool
from maskloop.runtime import report

ANSWER = """
with maskloop.load(folder) as llm:
    assert llm.generate("go", output=maskloop.Regex("ok")).value == "ok"
"""
USES = {
    "the library": ANSWER,
    "the command": "import maskloop.cli; maskloop.cli.main(['run', '--model', folder, '--regex', 'ok', 'go'])",
    "a check": "assert maskloop.check(maskloop.Regex('ok'), folder).allows('ok')",
}
OWN_USE = """
def use_the_libraries():
    import mlx_lm.models.llama, transformers
    network, tokenizer = mlx_lm.load(folder)
    assert type(network) is mlx_lm.models.llama.Model and callable(mlx_lm.generate)
    tensors = transformers.AutoTokenizer.from_pretrained(folder)("ab", return_tensors="pt")
    print(type(tensors["input_ids"]).__module__)
"""
ORDERS = {
    "after": ANSWER + "use_the_libraries()" + ANSWER,
    "during, on another thread": """
from concurrent.futures import ThreadPoolExecutor
from maskloop.engine.model import loading

def prepare_beside(*given, prepare=loading._prepare):
    with ThreadPoolExecutor() as threads:
        threads.submit(use_the_libraries).result()
    return prepare(*given)

loading._prepare = prepare_beside
"""
    + ANSWER,
}


def last_line(script, folder):
    command = [sys.executable, "-c", f"import json, sys, maskloop; folder = sys.argv[1]\n{script}", folder]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


@pytest.mark.parametrize("use", USES)
def test_an_answer_imports_nothing_heavy_into_the_program(folder, use):
    imported = json.loads(last_line(USES[use] + "\nprint(json.dumps(list(sys.modules)))", folder))
    assert "mlx.core" in imported
    assert not {"torch", "mlx_lm", "transformers.models", "xgrammar", "starlette"} & set(imported)


@pytest.mark.parametrize("order", ORDERS)
def test_a_program_can_use_torch_transformers_and_mlx_lm_beside_a_runtime(folder, order):
    assert last_line(OWN_USE + ORDERS[order], folder) == "torch"


def test_the_child_that_reads_a_tokenizer_imports_no_torch(folder):
    script = """
import os
from maskloop.engine.model import reading
at_exit = "import os, sys; os._exit = lambda _, leave=os._exit: leave(7 + ('torch._C' in sys.modules)); "
reading._BOOT = at_exit + reading._BOOT
with reading._child(folder, None) as (child, written):
    print(child.wait())
"""
    assert last_line(script, folder) == "7"


def test_the_supervisor_imports_only_what_masks_need(folder):
    script = """
from maskloop.grammar.xgrammar_internals import import_without_torch
import_without_torch()
import maskloop.grammar.workers.supervisor
print(json.dumps([name for name, module in sys.modules.items() if hasattr(module, "__file__")]))
"""
    imported = set(json.loads(last_line(script, folder)))
    assert "xgrammar.matcher" in imported
    assert not {"torch", "transformers", "mlx.core", "xgrammar.structural_tag", "structlog"} & imported


def test_the_command_imports_the_engine_while_its_check_starts_a_worker(monkeypatch, capsys):
    events, before = [], set(psutil.Process().children())

    class Watched(Pool):
        def start(self, vocabulary):
            events.append(vocabulary)
            super().start(vocabulary)

    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(report, "Pool", Watched)
    monkeypatch.setattr(flags, "_import_engine", lambda: events.append(len(set(psutil.Process().children()) - before)))
    assert main(["run", "--model", "./absent", "--regex", "(", "go"]) == 2
    assert "regex" in capsys.readouterr().err
    assert events == [1, BYTES]
