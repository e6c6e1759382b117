"""One line for each target, in the same form in every benchmark."""


def at_least(measure: str, value: float, target: float, detail: str = "") -> None:
    _report(measure, value, f">= {target:g}", value >= target, detail)


def at_most(measure: str, value: float, target: float, detail: str = "") -> None:
    _report(measure, value, f"<= {target:g}", value <= target, detail)


def _report(measure: str, value: float, target: str, met: bool, detail: str) -> None:
    verdict = "met" if met else "MISSED"
    print(
        f"{measure:<62}{value:>9,.{0 if value >= 100 else 2}f}  {target:<8} {verdict:<7}{detail}",
        flush=True,
    )
