"""Settings that every test shares."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

CONNECTION_SETTINGS = ("USERNAME", "PASSWORD", "_FILE", "NO_TLS", "CLIENT_ID", "KEEPALIVE_S")
FILL_CACHE = """
import sys
from banditfleet.scenario.loading import load
from banditfleet.simulation.grid import sweep_of

plan = load(*sys.argv[1:])
task = sweep_of(plan.task_name)
if not all(kernel.is_at_hand() for kernel in task.kernels(plan)):
    task.play(plan, [], None, plain=False)
"""

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_account(tmp_path_factory):
    """Tests and their children neither see nor touch the user's credentials."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        for name in list(os.environ):
            if name.startswith("BANDITFLEET_") and name.endswith(CONNECTION_SETTINGS):
                patch.delenv(name)
        yield


def pytest_configure():
    """A shell's `&` starts a job with SIGINT ignored, which the tests' children would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionstart(session):
    """Fill Numba's cache, so that `simulate` plays compiled code however short a test's sweep is.

    It comes before the workers start, or each would compile the same kernels.
    """
    if not hasattr(session.config, "workerinput"):
        covert = Path(__file__).parents[1] / "examples" / "covert.toml"
        with subprocess.Popen([sys.executable, "-c", FILL_CACHE]):
            subprocess.run([sys.executable, "-c", FILL_CACHE, covert])


def pytest_runtest_setup(item):
    if item.get_closest_marker("mosquitto") and not shutil.which(
        "mosquitto", path=f"{os.environ['PATH']}:/usr/sbin"
    ):
        pytest.skip("mosquitto is not installed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything, so there a skip means that something is broken."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"a skip is a failure in CI: {report.longrepr}"
    return report


@pytest.fixture(params=["embedded", pytest.param("mosquitto", marks=pytest.mark.mosquitto)])
def broker_kind(request):
    return request.param


@pytest.fixture
def compiled_checks(monkeypatch):
    """Agents in this process use the compiled checks, however short their runs."""
    monkeypatch.setattr(
        "banditfleet_agent.exclusion.calibrated.plain_check_s", lambda *_, **__: 1e9
    )


@pytest.fixture(scope="session")
def traces():
    """The folder of the three public testbed traces."""
    if "BANDITFLEET_TRACES" not in os.environ:
        pytest.skip("BANDITFLEET_TRACES does not name the folder of testbed traces")
    return Path(os.environ["BANDITFLEET_TRACES"]).resolve()
