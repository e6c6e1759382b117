"""A scenario and a seed keep their summary from one commit to the next."""

import json

import pytest

from tests.summaries.grid import RECORDED, play, scenarios


def rounded(number):
    """Processors may differ in the last digits of a sum."""
    return float(f"{float(number):.10g}")


@pytest.fixture(scope="module")
def recorded():
    lines = (json.loads(line, parse_float=rounded) for line in RECORDED.read_text().splitlines())
    return {line["name"]: line["summaries"] for line in lines}


@pytest.mark.parametrize("name", scenarios())
def test_a_seeded_scenario_gives_its_recorded_summaries(name, recorded):
    assert json.loads(json.dumps(play(name)), parse_float=rounded) == recorded[name]
