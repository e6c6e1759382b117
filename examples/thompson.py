"""Thompson sampling, named in own_files.toml: the command with the highest posterior draw."""

from banditfleet_core.distributions import beta
from banditfleet_core.registry import Setting

SETTINGS = {"prior": Setting(float, 1.0, "a and b of each command's Beta prior.")}


def choose(policy, turn):
    best, highest = 0, -1.0
    for command in range(len(turn.counts)):
        wins = turn.sums[command]
        losses = turn.counts[command] - wins
        draw = beta(turn.key, command, policy.prior + wins, policy.prior + losses)
        if draw > highest:
            best, highest = command, draw
    return best
