"""The two parts of the build that pyproject.toml can't express."""

import sys
from pathlib import Path

from setuptools import Extension, setup

LINKED = ("actors", "grammar", "runtime", "sizing")

if broken := [name for name in LINKED if not Path("maskloop", name, "__init__.py").is_file()]:
    sys.exit(
        f"maskloop/{broken[0]} must be a symbolic link to ../{broken[0]}, and zip archives lose links. "
        "Install from a git clone, a git URL, an sdist or a wheel."
    )

NATIVE = Path("maskloop/engine/backends/cpu/native")

# A plain shared library, called through ctypes. Without a C compiler the install still succeeds.
kernel = Extension(
    "maskloop.engine.backends.cpu._kernel",
    sources=sorted(map(str, NATIVE.rglob("*.c"))),
    depends=sorted(map(str, NATIVE.glob("*.h"))),
    extra_compile_args=[
        "-O2",
        "-ftree-vectorize",
        "-g0",
        "-std=gnu11",
        "-ffp-contract=fast",
        "-fno-math-errno",
        "-pthread",
    ],
    extra_link_args=["-pthread"],
    libraries=["m"],
    optional=True,
)

setup(ext_modules=[kernel] if sys.platform == "linux" else [])
