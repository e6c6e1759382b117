"""What the name of a sensor or a column suggests that it holds. Its readings must confirm it."""

import re
from collections.abc import Iterable
from functools import lru_cache

MIN_SENSORS = 3  # to compare; of two that disagree, either could be wrong

_TERMS = {  # nobody calls a place by these
    "battery": r"v?batt?(ery|erie|v)?|[a-z]*volt(s|age)?",
    "signal": r"rssi|linkquality|lqi|snr|signal",
    "humidity": r"[a-z]*(humid(ity|ite|ité)?|feucht(e|igkeit)|vochtigheid)|hum|rh",
    "pressure": r"[a-z]*pressure|luftdruck|luchtdruk|hpa|mbar|millibars?",
    "CO2": r"e?co2",
    "NO2": r"no2",
    "PM2.5": r"pm ?2[. ]?5",
    "PM10": r"pm ?10",
    "illuminance": r"illuminance|lux",
    "irradiance": r"irradiance",
    "dew point": r"dew ?point",
    "position": r"lat(itude)?|lon(gitude)?|elevation|altitude",
}
_PATTERNS = {
    **{quantity: rf"(?<![a-z])({words})(?![a-z])" for quantity, words in _TERMS.items()},
    "temperature": r"temp(?![lot])|(°|deg ?)[cf](?![a-z])",
    "speed": r"(?<![a-z])(wind ?)?(speed|spd)(?![a-z])",
    "direction": r"(?<![a-z])(wind ?)?dir(ection)?(?![a-z])",
    "on or off": r"^(binary sensor|switch|light|input boolean|automation)\..*|^on or off$",
    **{  # these words may also name a place, so they count only at the end of a name
        word: rf"(?<![a-z]){word}(fall)?( *\d+)?$"
        for word in ("power", "energy", "current", "wind", "rain", "moisture", "light", "uptime")
    },
}
_COMPILED = {quantity: re.compile(pattern) for quantity, pattern in _PATTERNS.items()}

TECHNICAL = {*_TERMS, "on or off", "a percentage"}  # a name leaves little doubt about these
DEVICE_HEALTH = {"battery", "signal", "uptime"}  # logged beside what a device is there to measure

_IDENTIFIER = re.compile(r"(.* )?(id|serial( ?number)?|channel|ch|port|address|no|nr)")
_BOOKKEEPING = re.compile(
    r"record|index|row|result|table|start|stop|status|flag|round|pulled|seq(uence)?|epoch|millis|"
    r"unnamed:? 0|column 1|\W*|(.* )?(time(stamp)?|date|elapsed|seconds|minutes|hours|unix).*"
)


@lru_cache(4_096)
def quantity_of(name: str) -> str:
    """What a sensor or a column measures, by the last word in its name that tells; or else ""."""
    words = _words(name)
    found = [
        (match.end(), quantity)
        for quantity, pattern in _COMPILED.items()
        for match in pattern.finditer(words)
    ]
    if found:
        return max(found)[1]
    return "a percentage" if "%" in name else ""


def is_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(_words(name)))


def suggests_bookkeeping(name: str) -> bool:
    return is_identifier(name) or bool(_BOOKKEEPING.fullmatch(_words(name)))


def is_incidental(name: str) -> bool:
    """Whether the name suggests something that is logged beside the readings."""
    return quantity_of(name) in {*DEVICE_HEALTH, "position"} or suggests_bookkeeping(name)


def likeliest(names: Iterable[str]) -> str:
    """The name that most likely holds what the sensors are there for, to offer as an example."""
    return min(
        names,
        key=lambda n: (is_incidental(n), quantity_of(n) != "temperature", not quantity_of(n)),
    )


def _words(name: str) -> str:
    """Turns "BattMin" and "batt_min" into "batt min", and "hPa" into "hpa"."""
    return re.sub(r"_|(?<=[A-Za-z][a-z])(?=[A-Z])", " ", name).lower()
