"""What a search found: in words, and as JUnit XML, which CI services show as tests."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from banditfleet.chaos.playing import JudgedRun
from banditfleet.chaos.schedules import describe
from banditfleet.record.folder import writing
from banditfleet_core.files import replacing


def describe_failure(failure: JudgedRun, run: int, seed: int, replay: list[str]) -> list[str]:
    return [
        f"Run {run} of seed {seed} failed. "
        f"It takes no more than this: {describe(failure.schedule)}.",
        *(
            f"  {line}"
            for text in (*failure.problems, *failure.notices)
            for line in text.splitlines()
        ),
        f"Its record and logs are in {failure.folder}.",
        f"To replay it: {shlex.join(replay)}",
    ]


def write_junit(
    path: Path, name: str, judged_runs: Mapping[int, JudgedRun], account: Sequence[str]
) -> None:
    """`account` describes the failure, if a run failed."""
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        name=_for_xml(name),
        tests=str(len(judged_runs)),
        failures=str(sum(bool(judged.problems) for judged in judged_runs.values())),
        errors="0",
        time=f"{sum(judged.seconds for judged in judged_runs.values()):.3f}",
    )
    for run, judged in sorted(judged_runs.items()):
        case = SubElement(
            suite,
            "testcase",
            classname=_for_xml(name),
            name=f"run {run}",
            time=f"{judged.seconds:.3f}",
        )
        if judged.problems:
            failure = SubElement(
                case, "failure", message=_for_xml(judged.problems[0].splitlines()[0])
            )
            failure.text = "\n".join(map(_for_xml, account))
        SubElement(case, "system-out").text = _for_xml(describe(judged.schedule))
    indent(root)
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            ElementTree(root).write(draft, encoding="utf-8", xml_declaration=True)


def _for_xml(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return "".join(char if char.isprintable() else " " for char in text)
