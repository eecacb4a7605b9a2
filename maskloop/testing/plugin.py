"""The pytest plugin. An async test that takes `maskloop_sim` runs as a scenario, on virtual time.

pytest loads this in every run, so it imports the kit only for a test that uses it.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable, Generator
from typing import Any, NoReturn

import pytest

__tracebackhide__ = True

_FIXTURE = "maskloop_sim"
_REPLAY = "run this test with --maskloop-seed {seed}"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("maskloop")
    group.addoption("--maskloop-seed", metavar="SEED", help="run each simulation once, under this seed")
    group.addoption("--maskloop-schedules", type=int, metavar="N", help="random schedules for each explored test")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "maskloop_explore(schedules=200, cancels=1000, faults=True): run a maskloop_sim test under many schedules",
    )
    config.addinivalue_line("markers", "maskloop_rows(n): the size of the batch in a maskloop_sim test")


@pytest.fixture
def maskloop_sim(request: pytest.FixtureRequest) -> Any:
    """A `maskloop.testing.Simulation`, for an async test. Other fixtures can't take it."""
    if not getattr(request.function, "_is_scenario", False):
        pytest.fail(f"{_FIXTURE} must be an argument of the test itself, which must be `async def`", pytrace=False)
    return _SimulationPlaceholder(request.node)


class _SimulationPlaceholder:
    """The fixture gives this, and each run of the test puts a new simulation in its place."""

    def __init__(self, item: pytest.Item) -> None:
        self.item = item

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"only the test itself can use {_FIXTURE}.{name}: each run has a new one")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_pycollect_makeitem(collector: Any, name: str, obj: Any) -> Generator[None, Any, Any]:
    """Makes the test synchronous before an asyncio plugin sees it, and gives it a loop of that plugin's."""
    is_test = inspect.iscoroutinefunction(obj) and collector.istestfunction(obj, name)
    if is_test and _FIXTURE in inspect.signature(obj).parameters:
        setattr(collector.obj, name, _as_test(obj))
    return (yield)


def _as_test(scenario: Callable[..., Awaitable[object]]) -> Callable[..., None]:
    @functools.wraps(scenario)
    def test(*self: object, **fixtures: Any) -> None:
        _simulate(lambda sim: scenario(*self, **fixtures | {_FIXTURE: sim}), fixtures[_FIXTURE].item)

    marks = [mark for mark in getattr(scenario, "pytestmark", []) if mark.name != "asyncio"]
    test.pytestmark = marks  # type: ignore[attr-defined]
    test._is_scenario = True  # type: ignore[attr-defined]
    return test


def _simulate(scenario: Callable[[Any], Awaitable[object]], item: pytest.Item) -> None:
    from maskloop import limits
    from maskloop.testing import simulation

    seed, schedules = (item.config.getoption(f"--maskloop-{name}") for name in ("seed", "schedules"))
    explore, sized = (item.get_closest_marker(f"maskloop_{name}") for name in ("explore", "rows"))
    rows = sized.args[0] if sized else limits.SIMULATED_ROWS
    if explore is None or seed is not None:
        simulation.play(scenario, seed or 0, rows, _REPLAY)
    else:
        options = dict(zip(("schedules", "cancels", "faults"), explore.args, strict=False), **explore.kwargs)
        options |= {} if schedules is None else {"schedules": schedules}
        simulation.search(scenario, _REPLAY, rows=rows, **options)
