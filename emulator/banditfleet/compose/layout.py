"""The names and paths on which a Compose file and its containers agree."""

import re
import unicodedata
from itertools import count
from pathlib import Path

from banditfleet.hosting.machines import emulated_ids
from banditfleet.scenario import Plan
from banditfleet.scenario.loading import DEFAULT_SCENARIO
from banditfleet.scenario.plans import SCENARIO_FILE

UID = 10001  # the Dockerfile's user
PORT = 1883
TLS_PORT = 8883
SCENARIO_FOLDER = "scenario"

PRIVATE = Path("/private")
"""A service's own volume. The set-up container has them all, as /private/SERVICE."""

RUNS = Path("/runs")
CERTIFICATES = Path("/certificates")
PROJECT_FILE = Path("/project-file")
"""Any file of the project, which shows the set-up container who owns it."""


def scenario_file() -> Path:
    """The scenario that was built into this image. banditfleet's own checkout has none."""
    path = Path("/project", SCENARIO_FOLDER, SCENARIO_FILE)
    return path if path.exists() else DEFAULT_SCENARIO


def machine_services(plan: Plan) -> dict[str, str]:
    """Each emulated machine's id, by the name of its service, which must be a plain host name."""
    services: dict[str, str] = {}
    for id in emulated_ids(plan):
        plain = unicodedata.normalize("NFKD", id).encode("ascii", "ignore").decode().lower()
        stem = "-".join(["machine", *re.findall(r"[a-z0-9]+", plain)])[:40].rstrip("-")
        names = (stem if copy == 1 else f"{stem}-{copy}" for copy in count(1))
        services[next(name for name in names if name not in services)] = id
    return services
