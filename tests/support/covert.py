"""The three reference instances of the covert task, and a run of the plain state machine."""

from banditfleet_agent.covert.strategy import CovertSettings, Strategy
from banditfleet_core.streams import derive
from banditfleet_machines.covert import gaussian_reward

INSTANCES = {
    "A": {"arms": [1.0, 0.0], "warden": [0.3, 1.0], "eta": 0.1},
    "B": {"arms": [1.0, 0.5, 0.0], "warden": [0.4, 0.6, -0.5], "eta": 0.05},
    "C": {"arms": [2.0, 1.25, 1.0, 0.5, 0.0], "warden": [0.5, 0.8, 0.3, 1.0, 0.6], "eta": 0.02},
}


def scenario(instance="B", **changes):
    return {"task": "covert", "seed": 1, "delta": 1e-4, **INSTANCES[instance], **changes}


def settings_of(warden, eta, **changes):
    defaults = {"seed": 1, "delta": 1e-2, "mode": "budgeted", "max_steps": 10**12}
    return CovertSettings(
        warden=tuple(warden), eta=eta, **defaults | {"max_pulls": 10**6} | changes
    )


def play(arms, warden, eta, **changes):
    """The strategy at its outcome, and its pulls."""
    settings = settings_of(warden, eta, **changes)
    strategy, key, pulls = Strategy(settings), derive(settings.seed, "test rewards"), []
    while strategy.outcome is None:
        pulls.append(strategy.observe(gaussian_reward(arms[strategy.arm], key, len(pulls))))
    return strategy, pulls
