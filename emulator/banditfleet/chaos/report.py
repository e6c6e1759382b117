"""What a search found: in words, and as JUnit XML, which CI services show as tests."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from banditfleet.chaos.schedules import describe
from banditfleet.chaos.search import JudgedRun
from banditfleet.record.folder import writing
from banditfleet_core.files import replacing


def describe_failure(failure: JudgedRun, run: int, seed: int, replay: list[str]) -> list[str]:
    return [
        f"Run {run} of seed {seed} failed. "
        f"It takes no more than this: {describe(failure.schedule)}.",
        *(f"  {line}" for line in (*failure.problems, *failure.notices)),
        f"Its record and logs are in {failure.folder}.",
        f"To replay it: {shlex.join(replay)}",
    ]


def write_junit(
    path: Path, name: str, judged_runs: Sequence[JudgedRun], account: Sequence[str]
) -> None:
    """`account` tells of the failure, if the last judged is one."""
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        name=_legal(name),
        tests=str(len(judged_runs)),
        failures=str(sum(bool(judged.problems) for judged in judged_runs)),
        errors="0",
        time=f"{sum(judged.seconds for judged in judged_runs):.3f}",
    )
    for run, judged in enumerate(judged_runs, 1):
        case = SubElement(
            suite,
            "testcase",
            classname=_legal(name),
            name=f"run {run}",
            time=f"{judged.seconds:.3f}",
        )
        if judged.problems:
            failure = SubElement(case, "failure", message=_legal(judged.problems[0]))
            failure.text = "\n".join(map(_legal, account))
        SubElement(case, "system-out").text = _legal(describe(judged.schedule))
    indent(root)
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            ElementTree(root).write(draft, encoding="utf-8", xml_declaration=True)


def _legal(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return "".join(char if char.isprintable() else " " for char in text)
