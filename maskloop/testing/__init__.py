"""Test your own code against maskloop, with no model, no download and no MLX. See docs/testing.md.

The names here are public. Every submodule is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from maskloop.testing.notes import Answer
    from maskloop.testing.rig import ScriptedRuntime, scripted
    from maskloop.testing.script import Call, CutOff
    from maskloop.testing.simulation import Simulation, explore, run
    from maskloop.testing.world import Event
else:
    # pytest imports this package for its plugin in every run, so a module is loaded only when a test uses it.
    _LAZY = {"ScriptedRuntime": "rig", "scripted": "rig", "Call": "script", "CutOff": "script", "Event": "world"}
    _LAZY |= dict.fromkeys(("Simulation", "explore", "run"), "simulation") | {"Answer": "notes"}

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'maskloop.testing' has no attribute {name!r}")
        return getattr(_import_module(f"{__name__}.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = ["Answer", "Call", "CutOff", "Event", "ScriptedRuntime", "Simulation", "explore", "run", "scripted"]
