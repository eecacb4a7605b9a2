"""Imports a subpackage without running the package around it.

Python looks only for a module's direct parent. So once `a.b` is in `sys.modules`, all that is under it can be imported
while `a` is not. Nothing stands in for `a`. A program that imports it gets the real one, which uses the same `a.b`.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib._bootstrap import _ModuleLockManager  # type: ignore[attr-defined]
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from types import ModuleType


def import_alone(name: str) -> None:
    """`name` is like "a.b". It does nothing if `a` is imported already, is missing, or isn't plain source files."""
    outer, _, inner = name.partition(".")
    with _ModuleLockManager(outer):  # Any thread that imports the package holds this lock meanwhile.
        if outer in sys.modules or name in sys.modules:
            return
        package = find_spec(outer)
        if not package or type(package.loader) is not SourceFileLoader:
            return
        spec = PathFinder.find_spec(name, package.submodule_search_locations)
        if spec and spec.loader:
            spec.loader.exec_module(subpackage := module_from_spec(spec))
            vars(subpackage)["__getattr__"] = partial(_import_under, name)
            sys.meta_path.insert(0, _ParentFinder(package, inner, subpackage))
            sys.modules[name] = subpackage


def _import_under(subpackage: str, name: str) -> ModuleType:
    """Serves `from a.b import c`, for which Python's own way of loading `c` would import `a` too."""
    if not name.isidentifier() or not find_spec(f".{name}", subpackage):
        raise AttributeError(f"module {subpackage!r} has no attribute {name!r}")
    return import_module(f".{name}", subpackage)


class _ParentFinder:
    """Python makes `b` an attribute of `a` only as it loads `a.b`, which it won't do again. So this finder answers for
    `a`, with the package's own file, and leaves both modules as an ordinary import would."""

    def __init__(self, package: ModuleSpec, inner: str, subpackage: ModuleType) -> None:
        class Loader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                setattr(module, inner, subpackage)
                vars(subpackage).pop("__getattr__", None)
                super().exec_module(module)

        package.loader = Loader(package.name, str(package.origin))
        self._package = package

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return self._package if name == self._package.name else None
