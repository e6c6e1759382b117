"""Finds the cheapest pulls that would show the leading arm * to be better than each rival b.

Every mode plans with one convex program. With N the pulls made so far, it finds the n ≥ 0 that

    minimises  nᵀMn/2 + price·Σn  subject to  1/(N_* + n_*) + 1/(N_b + n_b) ≤ r_b  for each b.

M is `ledger.overlaps`, so the first term measures what the pulls show the warden. The constraints
say how precisely the gap between the leader's mean and each rival's must be known.

Once n_* is fixed, each constraint is a lower bound, or floor, on one n_b. So the outer search
bisects on n_*, and the inner one solves a quadratic program with lower bounds. The best n_b may lie
above its floor: pulls of an arm that moves the warden's signal the other way hide the other pulls.
They are called cover. Track-and-Stop's solver makes every constraint tight, so it is wrong here.
"""

import math

import numpy as np

from banditfleet_core.arrays import Flags, Floats

_MAX_ODDS = 1e16  # a float cannot tell larger odds apart; `plan` says what they are
_BISECTIONS = 32  # on the logarithm of the odds, which gives about eight digits
_RIDGE = 1e-13  # added to M's diagonal, since M is singular when two warden means are equal
_ROUNDING = 1e-11  # a slope below this share of the size of its terms is only rounding error


def proportions(overlap: Floats, price: float, means: Floats) -> Floats:
    """Each arm's best share of the pulls: P = w/Σw for the cheapest w with 1/w_* + 1/w_b ≤ Δ_b²/2.

    With price 0 this maximises g(P)/√χ²(P), as in Theorem 2. With M = 0 it maximises g(P). If
    several arms tie for the lead, they get equal shares and the others get none.
    """
    leader = int(np.argmax(means))
    smallest = _smallest_gap(means)
    weights = np.zeros(len(means))
    for arm in range(len(means)):
        gap = means[leader] - means[arm]
        if smallest == 0:
            weights[arm] = 1.0 if gap == 0 else 0.0
        else:  # only the gaps' ratios matter, and using them avoids underflow and overflow
            ratio = min(gap, 1e50 * smallest) / smallest
            weights[arm] = ratio * ratio
    if smallest > 0:
        weights = plan(overlap, price, np.zeros(len(means)), leader, weights)
    size = total(weights)
    for arm in range(len(means)):
        weights[arm] /= size
    return weights


def information(weights: Floats, means: Floats) -> float:
    """The evidence that pulls in these amounts give against the closest rival.

    g = min over b of Δ_b² / (2·(1/w_* + 1/w_b)), which is the paper's infimum over alternatives.
    """
    leader = int(np.argmax(means))
    least = math.inf
    for rival in range(len(means)):
        if rival != leader:
            gap, product = means[leader] - means[rival], weights[leader] * weights[rival]
            if product == 0:
                return 0.0
            least = min(least, gap * gap * product / (2 * (weights[leader] + weights[rival])))
    return least


def plan(overlap: Floats, price: float, counts: Floats, leader: int, bounds: Floats) -> Floats:
    """Solve the program above for n, with N = `counts` and r = `bounds`.

    The leader's own entry in `bounds` is not used.

    The search is not on n_* itself, but on the odds: the ratio of the rival's term to the leader's
    in the tightest constraint. Then N_* + n_* = (1 + odds)/r, and no subtraction loses digits when
    n_* is very large or close to its least possible value.
    """
    arms = len(counts)
    tightest = math.inf
    for rival in range(arms):
        if rival != leader:
            tightest = min(tightest, bounds[rival])
    pulls, floors, slopes = np.zeros(arms), np.zeros(arms), np.zeros(arms)
    low, high = max(1 / _MAX_ODDS, counts[leader] * tightest - 1), _MAX_ODDS
    for _ in range(_BISECTIONS):
        odds = math.sqrt(low * high)
        leader_total = (1 + odds) / tightest  # N_* + n_*
        for arm in range(arms):
            if arm == leader:
                needed = leader_total
            else:
                needed = 1 / (bounds[arm] - tightest + odds / leader_total)
            floors[arm] = pulls[arm] = max(0.0, needed - counts[arm])
        _add_cover(overlap, price, leader, floors, pulls, slopes)
        # One more pull of the leader lowers each binding floor by ((N_b + n_b)/(N_* + n_*))².
        # The leader should get more pulls if that saves more than its own pull costs.
        saving = 0.0
        for rival in range(arms):
            if rival != leader and 0 < floors[rival] == pulls[rival]:
                ratio = (counts[rival] + pulls[rival]) / leader_total
                saving += max(0.0, slopes[rival]) * ratio * ratio
        if saving > slopes[leader]:
            low = odds
        else:
            high = odds
    return pulls


def _smallest_gap(means: Floats) -> float:
    leader = int(np.argmax(means))
    smallest = math.inf
    for rival in range(len(means)):
        if rival != leader:
            smallest = min(smallest, means[leader] - means[rival])
    return smallest


def total(values: Floats) -> float:
    result = 0.0
    for index in range(len(values)):
        result += values[index]
    return result


def _add_cover(
    overlap: Floats, price: float, leader: int, floors: Floats, pulls: Floats, slopes: Floats
) -> None:
    """Raise rivals' `pulls` above their floors for as long as that lowers the cost.

    `slopes` is filled with the cost's derivative by each arm's pulls. This is an active-set method.
    An arm is free if it is above its floor, and the free arms are kept at slope 0. Few are ever
    free, because M is close to a matrix of low rank.
    """
    entering = _steepest(overlap, price, leader, floors, pulls, slopes)
    if entering < 0:
        return
    free = np.zeros(len(pulls), np.bool_)
    # Rounding could make this cycle, hence the limit. Stopping early still meets every constraint.
    for _ in range(4 * len(pulls) + 20):
        direction = _direction(overlap, free, entering)
        curvature = 0.0
        for arm in range(len(pulls)):
            curvature += overlap[entering, arm] * direction[arm]
        length = -slopes[entering] / max(curvature, _RIDGE * overlap[entering, entering])
        leaving = -1
        for arm in range(len(pulls)):
            if free[arm] and pulls[arm] + length * direction[arm] < floors[arm]:
                length, leaving = (floors[arm] - pulls[arm]) / direction[arm], arm
        for arm in range(len(pulls)):
            moved = pulls[arm] + length * direction[arm]
            pulls[arm] = floors[arm] if arm == leaving else max(floors[arm], moved)
        steepest = _steepest(overlap, price, leader, floors, pulls, slopes)
        if leaving >= 0:
            free[leaving] = False
        elif steepest >= 0:
            free[entering], entering = True, steepest
        else:
            return


def _steepest(
    overlap: Floats, price: float, leader: int, floors: Floats, pulls: Floats, slopes: Floats
) -> int:
    """Fill `slopes` with Mn + price, and return the rival to raise next, or -1 if there is none.

    Of the rivals that are at their floor, it is the one whose pulls lower the cost fastest.
    """
    steepest, fastest = -1, 0.0
    for arm in range(len(pulls)):
        slope = size = price
        for other in range(len(pulls)):
            term = overlap[arm, other] * pulls[other]
            slope += term
            size += abs(term)
        slopes[arm] = slope
        curved = overlap[arm, arm] > 1e-200  # or the step along it would overflow
        if arm != leader and curved and pulls[arm] == floors[arm] and -slope > _ROUNDING * size:
            rate = -slope / math.sqrt(overlap[arm, arm])
            if rate > fastest:
                steepest, fastest = arm, rate
    return steepest


def _direction(overlap: Floats, free: Flags, entering: int) -> Floats:
    """The move that adds one pull of `entering` and keeps the free arms' slopes at 0."""
    members = np.flatnonzero(free)
    size = len(members)
    system = np.zeros((size, size + 1))
    for row in range(size):
        for column in range(size):
            system[row, column] = overlap[members[row], members[column]]
        system[row, row] *= 1 + _RIDGE
        system[row, size] = -overlap[members[row], entering]
    # Gauss-Jordan by hand: Numba and NumPy link different LAPACKs, and both must round alike.
    for pivot in range(size):
        for row in range(size):
            if row != pivot:
                factor = system[row, pivot] / system[pivot, pivot]
                for column in range(pivot, size + 1):
                    system[row, column] -= factor * system[pivot, column]
    direction = np.zeros(len(free))
    direction[entering] = 1.0
    for row in range(size):
        direction[members[row]] = system[row, size] / system[row, row]
    return direction
