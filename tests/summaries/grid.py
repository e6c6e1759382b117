"""Seeded scenarios of both tasks, whose summaries are kept in recorded.jsonl.

A change that is meant to alter results records them again: `python -m tests.summaries.grid`.
"""

import json
import warnings
from pathlib import Path

import banditfleet

EXAMPLES = Path(__file__).parents[2] / "examples"
RECORDED = Path(__file__).with_name("recorded.jsonl")
SEED, RUNS = 11, 2

NOISES = {
    "honest": {"kind": "honest"},
    "defective": {"kind": "defective", "rate": 0.3},
    "pmf": {"kind": "defective", "pmf": [0.5, 0.2, 0.2, 0.1]},
    "worst-arm": {"kind": "corrupted", "attack": "worst-arm", "after": 1000},
    "shift": {"kind": "corrupted", "attack": "shift", "budget": 300},
    "suppress-best": {"kind": "corrupted", "attack": "suppress-best"},
    "mimic": {"kind": "corrupted", "attack": "mimic", "rate": 0.5},
    "poison": {"kind": "corrupted", "attack": "poison", "commands": 50},
    "stealth": {"kind": "corrupted", "attack": "stealth", "beta": 0.8},
    "demote-leader": {"kind": "corrupted", "attack": "demote-leader"},
    "stuck-reward": {"kind": "stuck-reward", "value": 1},
    "frozen": {"kind": "frozen", "after": 500},
    "offset": {"kind": "offset", "by": -0.3, "over": 2000},
    "dead-arm": {"kind": "dead-arm", "arm": 0},
    "stuck-command": {"kind": "stuck-command", "arm": 2},
}
NIGHT = [{"at": 2000, "arms": [0.1, 0.1, 0.0, 0.0]}, {"at": 4000, "arms": [0.3, 0.9, 0.5, 0.1]}]
OUTAGES = [
    {"at": 500, "do": "kill", "target": "good-1"},
    {"at": 1500, "do": "restart", "target": "good-1"},
    {"at": 2000, "do": "set-noise", "target": "good-2", "noise": NOISES["stuck-reward"]},
    {"at": 4000, "do": "set-noise", "target": "good-2", "noise": NOISES["honest"]},
    {"at": 4100, "do": "readmit", "target": "good-2"},
]
SETTINGS = {
    "kl-ucb": {"policy.name": "kl-ucb"},
    "gaussian": {"reward_sd": 0.1},
    "no-rules": {"exclusion.rules": "none"},
    "paper-rules": {"exclusion.rules": "paper"},
    "tolerance": {"exclusion.tolerance": 0.05, "exclusion.same_arms": False},
    "readmission": {"exclusion.readmit_after": 500},
    "rare-checks": {"exclusion.check_every": 500},
    "drift": {"drift": NIGHT},
    "outages": {"faults": OUTAGES},
    "large": {"machines.good.count": 99, "h": 60, "rounds": 2000},
}


def fleet(noise):
    machines = [{"id": "good", "count": 4}, {"id": "odd", "noise": NOISES[noise]}]
    return {"rounds": 6000, "h": 3, "arms": [0.9, 0.7, 0.4, 0.1], "machines": machines}


def scenarios():
    """Each scenario and its overrides, by name."""
    grid = {noise: (fleet(noise), {}) for noise in NOISES}
    for name, overrides in SETTINGS.items():
        for noise in "defective", "worst-arm":
            grid[f"{name}, {noise}"] = fleet(noise), overrides
    for example in "algorithm2", "attacks", "drift", "faults", "own_classes", "own_files", "trace":
        grid[f"{example}.toml"] = EXAMPLES / f"{example}.toml", {}
    log = {"trace": str(EXAMPLES / "greenhouse.csv"), "reward_range": [0, 40], "h": 4}
    grid["a log at random"] = log, {"rounds": 3000}
    grid["a log in order"] = log, {"in_order": True}
    for mode in "budgeted", "paper", "open":
        for eta in 0.05, 0.5:
            grid[f"covert, {mode}, {eta}"] = EXAMPLES / "covert.toml", {"mode": mode, "eta": eta}
    return grid


def play(name):
    scenario, overrides = scenarios()[name]
    with warnings.catch_warnings(action="ignore"):
        sweep = banditfleet.simulate(scenario, overrides=overrides, seed=SEED, runs=RUNS)
    return [summary.model_dump(mode="json") for summary in sweep.runs]


if __name__ == "__main__":
    lines = [json.dumps({"name": name, "summaries": play(name)}) + "\n" for name in scenarios()]
    RECORDED.write_text("".join(lines))
