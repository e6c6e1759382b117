"""Other ways to run UCB. `python benchmarks/ucb_rivals.py NAME` prints the pulls per second.

Each imports what it needs itself, since two of them run in environments of their own.
"""

import math
import random
import sys
import time

MEANS = (0.9, 0.7, 0.5, 0.3, 0.1)
EXPLORATION = 6.25 * math.log(10**6)  # that of the fleet that they are compared with


def smpybandits(name="UCB"):
    from SMPyBandits import Policies

    def play(pulls):
        policy = getattr(Policies, name)(len(MEANS))
        policy.startGame()
        for _ in range(pulls):
            arm = policy.choice()
            policy.getReward(arm, float(random.random() < MEANS[arm]))

    return play, 30_000


def thompson():
    return smpybandits("Thompson")


def river():
    from river import bandit

    def play(pulls):
        policy, arms = bandit.UCB(delta=1.0, seed=1), range(len(MEANS))
        for _ in range(pulls):
            arm = policy.pull(arms)
            policy.update(arm, float(random.random() < MEANS[arm]))

    return play, 100_000


def plain():
    """Plain Python that updates only the pulled arm's index."""

    def play(pulls):
        draw, sqrt, means, exploration = random.random, math.sqrt, MEANS, EXPLORATION
        counts, sums, indices = [0] * len(means), [0.0] * len(means), [math.inf] * len(means)
        for _ in range(pulls):
            arm = indices.index(max(indices))
            counts[arm] = count = counts[arm] + 1
            sums[arm] = total = sums[arm] + (draw() < means[arm])
            indices[arm] = total / count + sqrt(exploration / count)

    return play, 1_000_000


def limit():
    """Bare Numba that stays on the leading arm until its index falls to the runner-up's."""
    import numba
    import numpy as np

    @numba.njit(error_model="numpy")
    def play(pulls):
        counts, sums = np.zeros(len(MEANS)), np.zeros(len(MEANS))
        indices = np.full(len(MEANS), np.inf)
        state = np.uint64(1)
        while pulls > 0:
            arm = indices.argmax()
            indices[arm] = -np.inf
            runner_up, mean, count, total = indices.max(), MEANS[arm], counts[arm], sums[arm]
            while True:
                state += np.uint64(0x9E3779B97F4A7C15)  # SplitMix64, faster than Numba's own
                bits = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
                bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
                total += ((bits ^ (bits >> 31)) >> 11) * 2.0**-53 < mean
                count += 1
                pulls -= 1
                index = total / count + math.sqrt(EXPLORATION / count)
                if index <= runner_up or pulls == 0:
                    break
            counts[arm], sums[arm], indices[arm] = count, total, index
        return sums.sum()

    return play, 30_000_000


RIVALS = {each.__name__: each for each in (smpybandits, thompson, river, plain, limit)}

if __name__ == "__main__":
    play, pulls = RIVALS[sys.argv[1]]()
    play(100)
    times_s = []
    for _ in range(5):
        start = time.process_time()
        play(pulls)
        times_s.append(time.process_time() - start)
    print(pulls / min(times_s))
