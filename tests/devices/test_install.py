"""The device's install stays in step with the whole one. .ci/check-installs really installs it."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def test_it_has_the_same_version_and_bounds_and_nothing_heavy():
    whole, device = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "device")
    )
    for key in "version", "requires-python":
        assert device[key] == whole[key]
    assert set(device["dependencies"]) <= set(whole["dependencies"])
    names = {Requirement(each).name for each in device["dependencies"]}
    assert not names & {"amqtt", "cryptography", "numba", "scipy"}
