"""A subpackage that was imported alone, and the package that a program imports before, during or after that."""

import subprocess
import sys

import pytest

FILES = {
    "__init__.py": "import __main__; __main__.on_import(); from .inner.first import VALUE",
    "inner/__init__.py": "",
    "inner/first.py": "from . import second; VALUE = second.VALUE",
    "inner/second.py": "VALUE = object()",
    "inner/third.py": "",
}
START = """
import sys, threading
from maskloop.process.subpackages import import_alone
on_import = lambda: None
"""
AS_USUAL = """
import outer.inner.first
assert outer.VALUE is outer.inner.first.VALUE is first.VALUE
assert not hasattr(outer.inner, "third")
print("ok")
"""
ORDERS = {
    "before": """
import outer
import_alone("outer.inner")
from outer.inner import first
""",
    "during": """
begun, go_on = threading.Event(), threading.Event()
on_import = lambda: (begun.set(), go_on.wait())
threading.Thread(target=__import__, args=["outer"]).start()
begun.wait()
(alone := threading.Thread(target=import_alone, args=["outer.inner"])).start()
go_on.set()
alone.join()
from outer.inner import first
""",
    "after": """
import_alone("outer.inner")
from outer.inner import first
assert not hasattr(sys.modules["outer.inner"], "absent")
assert "outer" not in sys.modules
""",
}


@pytest.mark.parametrize("order", ORDERS)
def test_the_package_is_the_usual_one_whenever_it_is_imported(tmp_path, order):
    (tmp_path / "outer/inner").mkdir(parents=True)
    for name, text in FILES.items():
        (tmp_path / "outer" / name).write_text(text)
    command = [sys.executable, "-c", START + ORDERS[order] + AS_USUAL]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("ok\n", "")
