"""How long the checks take in plain Python, which decides whether they are worth compiling."""

import math

from banditfleet_agent.comparison.state import MOST_WITHOUT_A_PANEL, PANEL_SEATS
from banditfleet_agent.settings import AgentSettings

_SHARE_KEPT = 0.7  # of a fleet. Its faulty machines are soon excluded, and then cost nothing.
_PULLS_EXPLORING = 2_000  # for so long, a machine gives most commands in every check

# In microseconds, fitted to fleets of 3 to 200 machines with 1 to 50 arms.
_FOR_A_MACHINE = 60
_FOR_A_COMMAND_AND_PEER, _WITH_A_PANEL = 20, 28
_FOR_A_PULL, _WITH_DRIFT = 1.2, 13
_FOR_A_PAIR, _BY_SLOT = 2.9, 0.6  # rewards of 0 or 1 are paired many at a time, at no cost


def plain_check_s(settings: AgentSettings, *, binary: bool) -> float:
    """The mean over a run's checks, in the seconds of `jit.kernels`.

    It is a rough fit, and no bound: the early checks of a long run can take many times as long.
    """
    size, pulls = len(settings.machines), settings.period * settings.h
    machines = max(int(_SHARE_KEPT * size), settings.exclusion.honest)
    exploring = min(math.sqrt(_PULLS_EXPLORING * size / (settings.rounds * settings.h)), 1.0)
    commands = min(1 + (len(settings.arms) - 1) * exploring, max(pulls / machines / 2, 1))
    return _check_s(settings, machines, commands, binary=binary)


def worst_check_s(settings: AgentSettings, *, binary: bool) -> float:
    """A check in which nobody is excluded, and each machine gives as many commands as it can."""
    size, pulls = len(settings.machines), settings.period * settings.h
    commands = min(len(settings.arms), max(pulls / size, 1))
    return _check_s(settings, size, commands, binary=binary)


def _check_s(settings: AgentSettings, machines: int, commands: float, *, binary: bool) -> float:
    """A check in which so many machines each give so many different commands."""
    size, pulls = len(settings.machines), settings.period * settings.h
    peers, for_a_command = machines - 1, _FOR_A_COMMAND_AND_PEER
    if size > MOST_WITHOUT_A_PANEL:
        peers, for_a_command = PANEL_SEATS, _WITH_A_PANEL
    for_a_pull = _FOR_A_PULL + (0.0 if binary else peers * _FOR_A_PAIR)
    if settings.exclusion.allow_drift:
        for_a_pull = _WITH_DRIFT + peers * _BY_SLOT
    for_a_machine = _FOR_A_MACHINE + peers * commands * for_a_command
    return (machines * for_a_machine + pulls * for_a_pull) / 1e6
