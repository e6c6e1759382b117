"""The pytest plugin. Every pytest run loads it, so it imports nothing until a test asks.

For the same reason it uses nothing that an old pytest or pluggy lacks.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet

import pytest

if TYPE_CHECKING:
    from pluggy import Result

    from banditfleet.testing import StartFleet

_starters: WeakKeyDictionary[pytest.Item, StartFleet] = WeakKeyDictionary()
_passed: WeakSet[pytest.Item] = WeakSet()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("banditfleet").addoption(
        "--fleet-seed", type=int, metavar="SEED", help="The seed of each fleet that names none."
    )


@pytest.fixture
def start_fleet(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[StartFleet]:
    """`await start_fleet(scenario, **keys)` starts a real broker, agent and machines.

    When the test is over they are stopped, and the run's record is verified.
    """
    __tracebackhide__ = True
    from banditfleet.testing import StartFleet

    seed = request.config.getoption("fleet_seed")
    starter = _starters[request.node] = StartFleet(tmp_path_factory.mktemp("fleets"), seed)
    yield starter
    problems = starter.close()
    if problems and request.node in _passed:
        pytest.fail("\n".join(problems), pytrace=False)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, Result[pytest.TestReport], None]:
    report = (yield).get_result()
    if starter := _starters.get(item):
        if report.when == "call" and report.passed:
            _passed.add(item)
        if report.failed and starter.fleets and hasattr(report.longrepr, "addsection"):
            # Added to the failure's text, since --show-capture can hide the report's sections.
            report.longrepr.addsection("banditfleet", starter.describe())  # type: ignore[union-attr]
