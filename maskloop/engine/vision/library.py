"""mlx-vlm's towers, without the rest of mlx-vlm.

Its packages do much as they are imported: they bring in torch, set transformers' log level, and make `AutoProcessor`
run a repository's code by default. So the few modules that define a tower are imported under another name, in packages
that have mlx-vlm's folders and none of its `__init__` files.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType

_ROOT = "_maskloop_mlx_vlm"


def module(family: str, name: str) -> ModuleType:
    """A copy of `mlx_vlm.models.<family>.<name>`."""
    found = find_spec("mlx_vlm")
    assert found and found.origin, "a model whose tower is loaded has the extra"  # noqa: PT018
    for path in ((), ("models",), ("models", family)):
        spec = ModuleSpec(".".join((_ROOT, *path)), None, is_package=True)
        spec.submodule_search_locations = [str(Path(found.origin).parent.joinpath(*path))]
        sys.modules.setdefault(spec.name, module_from_spec(spec))
    return import_module(f"{_ROOT}.models.{family}.{name}")
