"""Each example does what its comments say."""

from pathlib import Path

import pytest

from banditfleet import simulate

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "excluded"),
    [
        ("attacks", ["miswired", "stuck", "poisoner"]),
        ("drift", ["flaky"]),
        ("faults", ["node-2"]),
        ("own_classes", ["night-owl"]),
        ("own_files", ["flaky"]),
        ("trace", ["basement", "garage"]),
    ],
)
def test_who_is_excluded(name, excluded):
    assert simulate(EXAMPLES / f"{name}.toml").runs[0].excluded == excluded


def test_the_covert_example_finds_the_best_arm():
    assert simulate(EXAMPLES / "covert.toml").runs[0].best_arm == "0"
