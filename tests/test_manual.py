"""Holds the manual, which is README.md and docs/, to the code: its examples, its links, its names and its length.

Examples are found by their form, so a new one needs no test of its own.

- A page's Python blocks run in order, in one namespace that starts with an open `runtime`. They may use `await`.
  A small trained model stands in for the default one.
- A block that defines `test_` functions is run by pytest, as is examples/test_*.py.
- A Python block or a `curl` line that names 127.0.0.1:11435 is sent to a daemon on a tiny model. So is
  examples/with_*.py, by tests/server/test_examples_of_clients.py. Any other script in examples/ runs with no arguments.
- A `maskloop` line in an `sh` block is parsed.
- A relative link is followed to its file and heading.
"""

import ast
import asyncio
import dataclasses
import inspect
import re
import runpy
import shlex
import signal
from pathlib import Path

import httpx
import pytest

import maskloop
from maskloop import cli, sizing, testing, types
from maskloop.engine.model import files
from maskloop.runtime.intake.options import Options
from tests.support import tiny
from tests.support.processes import run_pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
DAEMON = "http://127.0.0.1:11435"


def blocks(page, language):
    """Each is padded with blank lines, so that a traceback has the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, block.start(3)) + re.sub(f"(?m)^{block[1]}", "", block[3])
        for block in FENCE.finditer(text)
        if block[2] == language
    ]


def defines_tests(block):
    return re.search(r"(?m)^(async )?def test_", block)


def programs(page):
    return [block for block in blocks(page, "python") if not defines_tests(block)]


def commands(*names):
    """The arguments of each line in an `sh` block that runs one of these, up to any redirection or pipe."""
    for page in PAGES:
        for block in blocks(page, "sh"):
            for line in re.findall(r"""(?:'[^']*'|"[^"]*"|#.*|\\\n|.)+""", block):
                words = shlex.split(line.replace("\\\n", " "), comments=True)
                if words and words[0] in names:
                    end = next((i for i, word in enumerate(words) if word[:1] in {*"<>|&"}), None)
                    yield pytest.param(words[1:end], id=f"{page.name}: {' '.join(words[1:3])}")


@pytest.fixture(scope="module")
async def runtime():
    """The small context ends an example whose answer rambles."""
    async with maskloop.Runtime.open(tiny.real_model(), context=1024) as opened:
        yield opened


@pytest.fixture(autouse=True)
def small_default_model(monkeypatch):
    monkeypatch.setattr(files, "default_model", lambda *_: tiny.real_model())


@pytest.mark.parametrize("page", list(filter(programs, PAGES)), ids=lambda page: page.name)
async def test_a_pages_python_runs(page, runtime, daemon):
    namespace = {"__name__": "__main__", "runtime": runtime}
    for block in programs(page):
        if DAEMON in block:
            block = block.replace(DAEMON, daemon.url).replace("llama3.2", "tiny")
        code = compile(block, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if code.co_flags & inspect.CO_COROUTINE:
            await eval(code, namespace)
        else:
            await asyncio.to_thread(exec, code, namespace)  # It may start an event loop of its own.


def test_the_examples_that_are_tests_pass(tmp_path):
    sources = [example.read_text(encoding="utf-8") for example in EXAMPLES.glob("test_*.py")]
    sources += ["\n".join(filter(defines_tests, blocks(page, "python"))) for page in PAGES]
    for number, source in enumerate(sources):
        (tmp_path / f"test_{number}.py").write_text(source, encoding="utf-8")
    report = run_pytest(tmp_path, "-p", "no:asyncio")
    assert re.match(r"\d+ passed in ", report.splitlines()[-1]), report


@pytest.mark.parametrize(
    "name", sorted(path.name for path in EXAMPLES.glob("*.py") if not path.name.startswith(("test_", "with_")))
)
def test_a_script_runs(name, monkeypatch, capsys):
    """test_examples_of_clients.py has those that need a daemon."""
    monkeypatch.setattr("sys.argv", [name])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed
    assert "failed" not in printed


@pytest.mark.parametrize("arguments", list(commands("maskloop", "scripts/maskloop")))
def test_a_command_line_parses(arguments, monkeypatch):
    for command in (cli.run, cli.extract, cli.batch, cli.size, cli.check):
        monkeypatch.setattr(command, "run", lambda _: None)
    monkeypatch.setattr("maskloop.server.daemon.serve", lambda settings: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert cli.main(arguments) == 0
    assert all((ROOT / word).exists() for word in arguments if word.startswith("examples/"))


@pytest.mark.parametrize("arguments", [each for each in commands("curl") if DAEMON in " ".join(each.values[0])])
def test_a_curl_line_gets_an_answer(arguments, daemon):
    url = next(word for word in arguments if word.startswith(DAEMON)).replace(DAEMON, daemon.url)
    reply = httpx.post(url, content=arguments[arguments.index("-d") + 1]) if "-d" in arguments else httpx.get(url)
    assert reply.is_success, reply.text


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^#)]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def undocumented(names):
    """The names that are in no example and no code span of the manual."""
    code = " ".join(re.findall(r"`+([^`]+)`+", "".join(page.read_text(encoding="utf-8") for page in PAGES)))
    return {name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", code)}


def test_the_manual_has_every_public_name_option_and_field():
    names = [*maskloop.__all__, *sizing.__all__, *testing.__all__, *Options.__annotations__]
    names += inspect.signature(maskloop.load).parameters
    for kind in (types.Result, types.Chunk, types.Usage, types.Confidence, types.Logprob, types.Stats):
        names += [field.name for field in dataclasses.fields(kind)]
    assert not undocumented(names)


@pytest.mark.parametrize("command", ["run", "extract", "batch", "serve", "size", "check"])
def test_the_manual_has_every_flag(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    flags = re.findall(r"(?m)^  (--[\w-]+)", capsys.readouterr().out)
    assert flags
    assert not undocumented(flags)


def test_the_manual_has_every_route(daemon):
    routes = httpx.get(f"{daemon.url}/openapi.json").json()["paths"]
    assert routes
    assert not undocumented(route.replace("{name}", "NAME") for route in routes)


@pytest.mark.parametrize(
    ("pages", "most"), [(PAGES, 12_000), ([ROOT / "docs/benchmarks.md"], 1500)], ids=["manual", "benchmarks"]
)
def test_the_manual_stays_short(pages, most):
    """Words are counted as `wc -w` counts them, code and tables included."""
    words = {page.name: len(page.read_text(encoding="utf-8").split()) for page in pages}
    assert sum(words.values()) <= most, words
