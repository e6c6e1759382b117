"""The pytest plugin. Every pytest run loads it, so it imports nothing until a test asks."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from banditfleet.testing import StartFleet

_STARTER = pytest.StashKey["StartFleet"]()
_PASSED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("banditfleet").addoption(
        "--fleet-seed", type=int, metavar="SEED", help="The seed of each fleet that names none."
    )


@pytest.fixture
def start_fleet(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator["StartFleet"]:
    """`await start_fleet(scenario, **keys)` starts a real broker, agent and machines.

    When the test is over they are stopped, and the run's record is verified.
    """
    __tracebackhide__ = True
    from banditfleet.testing import StartFleet

    seed = request.config.getoption("fleet_seed")
    starter = request.node.stash[_STARTER] = StartFleet(tmp_path_factory.mktemp("fleets"), seed)
    yield starter
    problems = starter.close()
    if problems and request.node.stash.get(_PASSED, False):
        pytest.fail("\n".join(problems), pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if starter := item.stash.get(_STARTER, None):
        if report.when == "call":
            item.stash[_PASSED] = report.passed
        if report.failed and starter.fleets and hasattr(report.longrepr, "addsection"):
            # Part of the failure itself, since --show-capture can hide a report's own sections.
            report.longrepr.addsection("banditfleet", starter.describe())  # type: ignore[union-attr]
    return report
