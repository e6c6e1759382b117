import json
import re

from banditfleet.scenario.loading import json_schema, load
from tests.support.commands import banditfleet


def test_init_writes_the_default_scenario_and_its_schema_and_never_overwrites(tmp_path):
    assert banditfleet("init", "lab/fleet.toml", cwd=tmp_path).returncode == 0
    path = tmp_path / "lab" / "fleet.toml"
    assert load(path) == load()
    schema = path.parent / path.read_text().splitlines()[0].removeprefix("#:schema ")
    assert json.loads(schema.read_text()) == json_schema()

    uncommented = re.sub(r"(?m)^# (?=\[|\w+ = )", "", path.read_text())
    path.write_text(uncommented)
    assert load(path).faults
    assert load(path).expect.excluded

    again = banditfleet("init", "lab/fleet.toml", cwd=tmp_path)
    assert (again.returncode, "already exists" in again.stderr) == (2, True)
    assert path.read_text() == uncommented


def test_init_writes_a_scenario_with_telemetry_whose_backend_finds_its_faults(tmp_path):
    assert banditfleet("init", "--telemetry", cwd=tmp_path).returncode == 0
    done = banditfleet("run", "scenario.toml", "--set=round_s=0.03", "--out=run", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    rows = (tmp_path / "run/clients/backend/temperatures.csv").read_text()
    alerts = sorted(re.findall(r",([\w-]*),,(.+)", rows))
    assert alerts == [("door", "faulty"), ("roof", "faulty"), ("shed", "silent")]
