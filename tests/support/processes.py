"""Python in a process of its own."""

import subprocess
import sys

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"
"""Starts a script. transformers imports torch if it can, which costs each process seconds, and nothing here uses it.
The tests of `maskloop run` and of packaging leave it in, as users do."""

MASKLOOP = [sys.executable, "-c", WITHOUT_TORCH + "import maskloop.__main__"]


def run_pytest(folder, *arguments):
    """Its standard output."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:hypothesispytest", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False).stdout
