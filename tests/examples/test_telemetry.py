"""The greenhouse in which `watch` is the backend, and is killed midway."""

import re

import pytest

import banditfleet
from tests.support.containers import compose_command
from tests.support.devices import EXAMPLES

IN_COMPOSE = pytest.mark.compose, pytest.mark.timeout(900), pytest.mark.xdist_group("compose")


@pytest.mark.mosquitto
@pytest.mark.parametrize("compose", [False, pytest.param(True, marks=IN_COMPOSE)])
def test_watch_names_the_three_bad_sensors_once_and_no_other(compose, tmp_path):
    if compose:
        compose_command()
    result = banditfleet.run(
        EXAMPLES / "telemetry.toml", broker="mosquitto", compose=compose, out=tmp_path
    )
    assert result.passed
    assert banditfleet.verify(tmp_path)
    said = (tmp_path / "logs/client.watch.log").read_text(encoding="utf-8")
    assert said.count("Watching greenhouse/+/state") == 2
    alerts = re.findall(r"(?m)^[-\d]+ [:\d]+  ([\w-]+) +(\w+)", said)
    assert sorted(alerts) == [("faulty", "door"), ("faulty", "roof"), ("silent", "shed")], said
    judged = banditfleet.judge(tmp_path / "clients/watch/temperatures.csv").machines
    assert sorted(alerts) == sorted((s.status, id) for id, s in judged.items() if s.status != "ok")
