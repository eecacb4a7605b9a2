"""Each way of installing gives a package that works outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import HAS_KERNEL

ROOT = Path(__file__).parent.parent
SOURCES = ["actors", "grammar", "maskloop", "runtime", "sizing"]


def call(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for name in SOURCES:
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, copy)
    return copy


def build(source, *flags):
    """With this environment's setuptools. The install from git is the one that tests the build's own requirements."""
    return call(sys.executable, "-m", "build", "--no-isolation", *flags, cwd=source)


def install(requirement, target, **environment):
    flags = ["--no-deps", "--no-cache-dir", "--no-compile", "--target", target]
    return call(sys.executable, "-m", "pip", "install", *flags, requirement, env=os.environ | environment)


def answer_from(target, model):
    """What the installed command prints. Returns its standard error."""
    assert {path.name for path in target.iterdir() if path.suffix != ".dist-info"} == {"bin", "maskloop"}
    script = "import sys, maskloop.cli as cli; assert cli.__file__.startswith(sys.argv[1]); cli.main(sys.argv[2:])"
    arguments = ["run", "--model", model, "--regex", "ok", "go"]
    done = call(sys.executable, "-c", script, target, *arguments, cwd=target)
    assert (done.returncode, done.stdout) == (0, "ok\n"), done.stderr
    return done.stderr


def test_a_wheel_built_from_the_sdist_runs_on_the_kernel(source, tmp_path, folder, monkeypatch):
    """Optimising the kernel would take most of a minute, and every other test runs that build."""
    (compiler := tmp_path / "cc").write_text('#!/bin/sh\nexec cc "$@" -O0\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    built = build(source)
    assert built.returncode == 0, built.stderr
    assert install(next(source.glob("dist/*.whl")), tmp_path / "site").returncode == 0
    assert "kernel is missing" not in answer_from(tmp_path / "site", folder)


def test_a_git_url_installs_even_with_no_c_compiler(source, tmp_path, folder):
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
        assert call("git", *command, cwd=source).returncode == 0
    assert install(f"git+{source.as_uri()}", tmp_path / "site", CC="false").returncode == 0
    assert ("kernel is missing" in answer_from(tmp_path / "site", folder)) == HAS_KERNEL


def test_a_copy_that_lost_its_links_fails_to_build_and_says_why(source):
    link = source / "maskloop" / "actors"
    link.unlink()
    link.write_text("../actors")
    built = build(source, "--wheel")
    assert built.returncode != 0
    assert "zip archives lose links" in built.stdout + built.stderr
