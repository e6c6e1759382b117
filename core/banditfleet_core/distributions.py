"""Normal, Gamma and Beta draws. Like `uniform`, each depends on a key and a position.

A draw may reject any number of tries. So its further tries come from a new stream, whose key is
taken from the first try's bits.
"""

import math

import numpy as np

from banditfleet_core.streams import bits, uniform

# A ziggurat for N(0, 1) (Marsaglia and Tsang, 2000): layers of one area, the lowest with the tail.
_LAYERS = 256
_TAIL = 3.654152885361009
_AREA = 0.004928673233974658


def _density(x: float) -> float:
    return math.exp(-0.5 * x * x)


def _widths() -> list[float]:
    widths = [_AREA / _density(_TAIL), _TAIL]
    while len(widths) < _LAYERS:
        widths.append(math.sqrt(-2 * math.log(_AREA / widths[-1] + _density(widths[-1]))))
    return [*widths, 0.0]


_WIDTHS = np.array(_widths())


def ziggurat(key: int, position: int) -> float:
    """A draw from N(0, 1). Compiled, it is five times as fast as `streams.normal`."""
    drawn = bits(key, position)
    own, used = int(drawn >> 1), 1
    while True:
        layer, x, _ = _try(drawn)
        is_normal, x, used = _settle(layer, x, own, used)
        if is_normal:
            return x
        drawn, used = bits(own, used + 1), used + 2


def gamma(key: int, position: int, shape: float) -> float:
    """A draw from Gamma(shape, 1), for shape > 0, by Marsaglia and Tsang's method (2000)."""
    if shape >= 1.0:
        # Nearly every first try lies inside its layer and passes the squeeze.
        drawn, d = bits(key, position), shape - 1.0 / 3.0
        layer, x, u = _try(drawn)
        t = x / math.sqrt(9.0 * d)
        if abs(x) < _WIDTHS[layer + 1] and _is_squeezed(x, t, u, d):
            return d * (1.0 + t) * (1.0 + t) * (1.0 + t)
    return _gamma_in_full(key, position, shape)


def beta(key: int, position: int, a: float, b: float) -> float:
    """A draw from Beta(a, b). It uses the gamma draws at 2·position and the next."""
    x = gamma(key, 2 * position, a)
    both = x + gamma(key, 2 * position + 1, b)
    if both > 0.0:
        return x / both
    return 1.0 if uniform(key, 2 * position) * (a + b) < a else 0.0  # both draws underflowed


def _try(drawn: int) -> tuple[int, float, float]:
    """From 64 bits: a layer, a point across it, and a uniform draw."""
    layer = int(drawn & 255)
    across = (int((drawn >> 8) & 0xFFFFFFFF) + 0.5) * 2.0**-31 - 1.0
    return layer, across * float(_WIDTHS[layer]), (int(drawn >> 40) + 0.5) * 2.0**-24


def _settle(layer: int, x: float, own: int, used: int) -> tuple[bool, float, int]:
    """Accept or reject a try of the ziggurat, with draws from the stream `own` at `used` and after.

    Returns whether it was accepted, the normal draw, and the next unused position.
    """
    is_normal = abs(x) < _WIDTHS[layer + 1]
    while layer == 0 and not is_normal:
        beyond = -math.log1p(-uniform(own, used)) / _TAIL
        is_normal = -2.0 * math.log1p(-uniform(own, used + 1)) > beyond * beyond
        x, used = math.copysign(_TAIL + beyond, x), used + 2
    if not is_normal:
        low, high = _density(_WIDTHS[layer]), _density(_WIDTHS[layer + 1])
        is_normal = low + uniform(own, used) * (high - low) < _density(x)
    return is_normal, x, used


def _is_squeezed(x: float, t: float, u: float, d: float) -> bool:
    """The squeeze: a test that accepts most tries without a logarithm.

    A try's chance of being accepted is at least 1 − x⁴ / (108·d·min(1, 1 + t)).
    """
    return x * x * x * x < (1.0 - u) * 108.0 * d * min(1.0, 1.0 + t)


def _gamma_in_full(key: int, position: int, shape: float) -> float:
    if not 0.0 < shape < math.inf:
        raise ValueError("a Gamma or Beta draw needs parameters above 0")
    drawn = bits(key, position)
    own, used, scale = int(drawn >> 1), 1, 1.0
    if shape < 1.0:
        shape, scale = shape + 1.0, math.exp(math.log1p(-uniform(own, 0)) / shape)
    d = shape - 1.0 / 3.0
    while True:
        layer, x, u = _try(drawn)
        is_normal, x, used = _settle(layer, x, own, used)
        t = x / math.sqrt(9.0 * d)
        v = (1.0 + t) * (1.0 + t) * (1.0 + t)
        if is_normal and v > 0.0 and math.log(u) < 0.5 * x * x + d * (1.0 - v + math.log(v)):
            return scale * d * v
        drawn, used = bits(own, used + 1), used + 2
