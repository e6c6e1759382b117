"""The tutorial, followed to the letter. `make test` has done its set-up, and the tests marked
`compose` do its step in containers."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import banditfleet
from tests.support.brokers import free_port

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial/index.md"
STEP = re.compile(
    r"(?:Save this as `(.+)`:\n\n(?:<!--.*\n)?)?^```\w+\n((?s:.*?))^```", re.MULTILINE
)
DONE_ELSEWHERE = re.compile(r"^(make |\. \.venv|pip |.*docker compose).*\n", re.MULTILINE)


def test_it_works_from_the_first_line_to_the_last(tmp_path):
    text = TUTORIAL.read_text(encoding="utf-8").replace("18830", str(free_port()))
    script = "".join(
        f"cat > {name} <<'END'\n{block}END\n" if name else DONE_ELSEWHERE.sub("", block)
        for name, block in STEP.findall(text)
    )
    (tmp_path / "clone").mkdir()
    environment = {key: value for key, value in os.environ.items() if "PYTEST" not in key}
    environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    shell = subprocess.Popen(
        ["bash", "-ec", script], cwd=tmp_path / "clone", env=environment, process_group=0
    )
    try:
        assert shell.wait() == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)

    folder = tmp_path / "my-fleet"
    assert "rusty" in (folder / "first/report.html").read_text(encoding="utf-8")
    assert banditfleet.load(folder / "field").summary.machines["porch"].pulls > 1_000
    assert "porch" in (folder / "field.csv").read_text(encoding="utf-8")
    assert "door is faulty" in (folder / "greenhouse.html").read_text(encoding="utf-8")
    example = TUTORIAL.parents[2] / "examples/greenhouse.csv"
    assert (folder / "greenhouse.csv").read_bytes() == example.read_bytes()
