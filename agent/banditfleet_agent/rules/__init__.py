"""The rule sets that decide who is excluded. See docs/rules.md."""

from collections.abc import Callable

from banditfleet_agent.rules.base import Rules, Standings, Verdict
from banditfleet_agent.rules.calibrated import CalibratedRules
from banditfleet_agent.rules.paper import PaperRules
from banditfleet_agent.settings import AgentSettings

__all__ = ["RULE_SETS", "Rules", "Standings", "Verdict", "make_rules"]

RULE_SETS: dict[str, Callable[[AgentSettings], Rules]] = {
    "calibrated": CalibratedRules,
    "paper": PaperRules,
    "none": Rules,
}


def make_rules(settings: AgentSettings) -> Rules:
    return RULE_SETS[settings.exclusion.rules](settings)
