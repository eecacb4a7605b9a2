"""The choice of a Python, on machines that stand-in commands describe."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent.parent / "scripts"
LINUX = {"uname": "echo Linux", "getconf": "echo glibc 2.36"}
MAC = {"uname": "echo Darwin", "sysctl": "echo 1", "sw_vers": "echo 14.0"}


def python(minor, machine="x86_64", venv=True):
    """This Python, passing for another. Asked to run a module, it only says so."""
    disguise = (
        f"import sys, platform, ensurepip, venv; sys.version_info = (3, {minor}, 0); "
        f"platform.python_version = lambda: '3.{minor}.0'; platform.machine = lambda: '{machine}'"
    ) + "; sys.modules['ensurepip'] = None" * (not venv)
    return f'[ "$1" = -c ] && exec "{sys.executable}" -c "{disguise}\n$2"\necho "3.{minor} ran $*"; [ "$2" = pip ]'


def install(folder, commands):
    folder.mkdir(parents=True)
    for name, body in commands.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)


@pytest.fixture
def setup(tmp_path):
    """Runs scripts/setup up to its making of a venv, with a folder on the PATH for each set of commands."""
    shutil.copytree(SCRIPTS, tmp_path / "scripts")
    install(tmp_path / "maskloop/engine/backends/cpu/native", {"sets.c": ""})
    install(tmp_path / "maskloop/engine/backends/cpu/native/sets", {"sse2.c": ""})
    for name in ("setup.py", "pyproject.toml"):
        (tmp_path / name).touch()
    (tools := tmp_path / "tools").mkdir()
    for name in ("bash", "cat", "cksum", "dirname"):
        (tools / name).symlink_to(shutil.which(name))

    def run(*commands):
        folders = [tmp_path / f"bin {index}" for index in range(len(commands))]
        for folder, each in zip(folders, commands, strict=True):
            install(folder, each)
        path = ":".join(map(str, [*folders, tools]))
        done = subprocess.run([tmp_path / "scripts/setup"], env={"PATH": path}, capture_output=True, text=True)
        assert done.returncode == 1
        return done.stderr

    return run


@pytest.mark.parametrize(
    ("path", "chosen"),
    [
        ([LINUX | {"python3": python(12), "python3.14": python(14)}], 12),
        ([LINUX | {"python3": python(15), "python3.13": python(13), "python3.11": python(11)}], 13),
        ([LINUX | {"python3": python(15)}, {"python3": python(11)}], 11),
        ([LINUX | {"python3": python(12, venv=False), "python3.14": "exit 127", "python": python(11)}], 11),
        ([MAC | {"python3": python(9, "arm64"), "python3.14": python(14), "python3.12": python(12, "arm64")}], 12),
    ],
)
def test_setup_picks_a_python_that_has_wheels(setup, path, chosen):
    assert setup(*path) == f"3.{chosen} ran -m venv --clear .venv\n"


def test_a_venv_that_an_unsuitable_python_made_is_made_again(setup, tmp_path):
    install(tmp_path / ".venv/bin", {"python": python(15)})
    assert setup(LINUX | {"python3": python(13)}) == "3.13 ran -m venv --clear .venv\n"


@pytest.mark.parametrize(
    ("commands", "said"),
    [
        (LINUX, ["3.11 to 3.14"]),
        (LINUX | {"python3": python(15)}, ["3.11 to 3.14", "python3 is CPython 3.15.0"]),
        (LINUX | {"python3": python(12, venv=False)}, ["install python3.12-venv"]),
        (LINUX | {"getconf": "echo glibc 2.34"}, ["glibc 2.35 or later", "has glibc 2.34"]),
        (LINUX | {"getconf": "exit 1"}, ["glibc 2.35 or later"]),
        (MAC | {"sw_vers": "echo 13.6.1"}, ["macOS 14 or later", "this is macOS 13.6.1"]),
        (MAC | {"sysctl": "exit 1"}, ["Apple silicon"]),
        (MAC | {"python3": python(13)}, ["for arm64", "is built for x86_64"]),
        ({"uname": "echo MINGW64_NT"}, ["WSL"]),
    ],
)
def test_setup_says_what_the_machine_lacks_before_it_installs(setup, commands, said):
    message = setup(commands)
    assert message.startswith("maskloop needs ")
    assert [part for part in said if part not in message] == []
