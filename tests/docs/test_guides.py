"""The examples that the guides to devices begin with. `simulate` cannot play these two."""

import os
import sys
from pathlib import Path

import banditfleet
from banditfleet.scenario.loading import load

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_example_program_survives_its_faults(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    result = banditfleet.run(EXAMPLES / "program.toml", out=tmp_path)
    assert result.passed
    assert result.summary.machines["porch"].pulls > 500


def test_the_example_with_a_device_can_be_paced_and_have_no_end():
    plan = load(EXAMPLES / "device.toml", overrides={"rounds": None, "round_s": 60})
    assert plan.is_endless
    assert plan.hardware == {"porch"}
