"""Sliding-window UCB (Garivier and Moulines, 2011), named in own_files.toml.

The memory holds T and S of each command within the window, and then the window's pulls, as a ring.
"""

import math

from banditfleet_core.registry import Setting

SETTINGS = {"window": Setting(int, 500, "how many of its latest pulls a machine remembers.")}


def exploration(run):
    return 0.5 * math.log(run.window)


def memory(run):
    return 2 * run.arms + 2 * run.window


def choose(policy, turn):
    best, highest = 0, -1.0
    for command in range(policy.arms):
        count, total = turn.memory[2 * command], turn.memory[2 * command + 1]
        if count == 0:
            return command
        index = total / count + math.sqrt(policy.exploration / count)
        if index > highest:
            best, highest = command, index
    return best


def update(policy, turn, command, reward):
    memory, slot = turn.memory, 2 * policy.arms + 2 * (turn.number % policy.window)
    oldest = int(memory[slot]) - 1  # -1 while the slot is empty
    if oldest >= 0:
        memory[2 * oldest] -= 1
        memory[2 * oldest + 1] -= memory[slot + 1]
    memory[slot], memory[slot + 1] = command + 1.0, reward
    memory[2 * command] += 1
    memory[2 * command + 1] += reward
