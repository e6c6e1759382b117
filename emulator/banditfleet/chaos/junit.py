"""A search's runs as JUnit XML, which CI services show as tests."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from banditfleet.chaos.schedules import describe
from banditfleet.chaos.search import Trial
from banditfleet.record.folder import writing
from banditfleet_core.files import replacing


def write_junit(path: Path, name: str, trials: Sequence[Trial], account: Sequence[str]) -> None:
    """`account` tells of the failure, if the last trial is one."""
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        name=_legal(name),
        tests=str(len(trials)),
        failures=str(sum(bool(trial.problems) for trial in trials)),
        errors="0",
        time=f"{sum(trial.seconds for trial in trials):.3f}",
    )
    for run, trial in enumerate(trials, 1):
        case = SubElement(
            suite,
            "testcase",
            classname=_legal(name),
            name=f"run {run}",
            time=f"{trial.seconds:.3f}",
        )
        if trial.problems:
            failure = SubElement(case, "failure", message=_legal(trial.problems[0]))
            failure.text = "\n".join(map(_legal, account))
        SubElement(case, "system-out").text = _legal(describe(trial.schedule))
    indent(root)
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            ElementTree(root).write(draft, encoding="utf-8", xml_declaration=True)


def _legal(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return "".join(char if char.isprintable() else " " for char in text)
