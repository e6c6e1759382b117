"""A policy and an attack, named in own_classes.toml.

Both decide from `history` alone and draw from `history.random`. Then a seed fixes the run, and a
restarted machine goes on as if nothing had happened.
"""


class EpsilonGreedy:
    """Commands the best-looking arm, and a random one with chance `epsilon`."""

    def __init__(self, epsilon):
        self.epsilon = epsilon

    def command(self, history):
        if 0 in history.counts:
            return history.counts.index(0)
        if history.random.random() < self.epsilon:
            return history.random.randrange(history.arms)
        return history.means.index(max(history.means))


class NightShift:
    """Obeys for a thousand rounds, then pulls at random for a thousand, and so on."""

    def pull(self, command, history):
        night = history.round // 1000 % 2
        return history.random.randrange(history.arms) if night else command
