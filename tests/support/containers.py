"""A Compose project in real containers, under a name that no other project has."""

import json
import os
import secrets
import subprocess
from contextlib import contextmanager
from functools import cache

import pytest

from banditfleet.runtime.services import write_image
from banditfleet.scenario.loading import load

BASE_IMAGE = "debian:bookworm-slim"
SENSOR = "import banditfleet; banditfleet.serve([0.9, 0.5, 0.1].__getitem__)"


def _output(*command):
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


@cache
def compose_command():
    """Skips the test, with the reason, where it cannot run."""
    if not _output("docker", "version"):
        pytest.skip("Docker is not running")
    if not _output("docker", "image", "inspect", BASE_IMAGE):
        pytest.skip(f"run `docker pull {BASE_IMAGE}`, or `.ci/compose-prepare .`")
    named = os.environ.get("BANDITFLEET_COMPOSE")
    for command in [[named]] if named else [["docker", "compose"], ["docker-compose"]]:
        if (version := _output(*command, "version", "--short")) and not version.startswith("1."):
            return command
    pytest.skip("Compose 2 or later is not installed; BANDITFLEET_COMPOSE can name its program")


def docker(*arguments):
    done = subprocess.run(["docker", *arguments], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def device_image(folder):
    """The tag of an image that has banditfleet, for a device to run or to build on."""
    (folder / "image").mkdir()
    write_image(load(), folder / "image")
    docker("build", "--quiet", "--tag", tag := f"test-{secrets.token_hex(4)}", folder / "image")
    try:
        yield tag
    finally:
        docker("rmi", "--no-prune", tag)


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.name = f"test-{secrets.token_hex(4)}"

    def compose(self, *arguments, exit_code=0):
        done = subprocess.run(
            [*compose_command(), "--project-name", self.name, *arguments],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == exit_code, done.stdout[-3_000:] + done.stderr[-3_000:]
        return done.stdout

    def containers(self):
        """What `docker inspect` says of each, by service."""
        found = json.loads(docker("inspect", *self.compose("ps", "--all", "--quiet").split()))
        return {c["Config"]["Labels"]["com.docker.compose.service"]: c for c in found}

    def exit_codes(self):
        """Wait until every container has stopped by itself."""
        ids = {service: container["Id"] for service, container in self.containers().items()}
        return dict(zip(ids, map(int, docker("wait", *ids.values()).split()), strict=True))

    def runs(self):
        return sorted((self.folder / "runs").iterdir())


@contextmanager
def project(folder):
    made = Project(folder)
    try:
        yield made
    finally:
        print(made.compose("logs", "--no-color", "--tail=30"))  # shown if the test fails
        made.compose("down", "--volumes", "--remove-orphans", "--timeout=0")
        devices = _output("docker", "images", "--format={{.Repository}}", f"{made.name}-*").split()
        _output("docker", "rmi", "--no-prune", f"banditfleet:{made.name}", *devices)
