from types import SimpleNamespace

import psutil
import pytest

from banditfleet import RunError, run
from banditfleet.runtime import capacity
from tests.support.commands import small


@pytest.fixture(autouse=True)
def _small_computer(monkeypatch, tmp_path):
    (tmp_path / "ports").write_text("32768\t33268\n")
    monkeypatch.setattr(capacity, "_PORT_RANGE", tmp_path / "ports")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10**9))


@pytest.mark.parametrize(
    ("count", "processes", "words"),
    [
        (300, None, "300 processes need over 2 GB, and this computer has 1 GB.* --processes 4"),
        (501, 2, "501 machines need a port each, and this computer has 500.* --scheduler"),
    ],
)
def test_a_fleet_that_cannot_fit_is_refused_before_it_starts(count, processes, words, tmp_path):
    with pytest.raises(RunError, match=words):
        run(small(machines=count), processes=processes, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_one_that_just_fits_is_not():
    assert capacity.check_capacity(machines=500, processes=142) is None
