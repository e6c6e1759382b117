"""Which columns are sensors, and in what unit."""

import shlex

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditfleet.sensors.reading.log import read_log
from banditfleet_core.errors import InputError
from tests.support.sensor_logs import sound

TABLE = sound(4, 500).set_axis(["time", "door", "window", "shelf", "x"], axis=1)
STEPS, X = np.arange(500), TABLE["x"]
NOISE = np.random.default_rng(0).normal(size=500)
WORDS = ["table", "northpark", "index", "status", "power", "light", "mean-street", "mean", "total"]
WORDS += ["row", "start", "result", "wind", "current", "record", "serial", "id", "feed", "machine"]
WORDS += ["node", "lat", "temple", "humidor", "date-palm", "No."]
FAULTS = {
    "sound": X,
    "offset": X + 6,
    "late offset": X + 30 * (STEPS > 200),
    "double": 2 * X,
    "-127": -127 + 0 * X,
    "0": 0 * X,
    "stuck": 21.3 + 0 * X,
    "freezes": X.where(STEPS < 100).ffill(),
    "dropouts": X.where(STEPS % 3 > 0, -127),
    "noise": 60 + 9 * NOISE.round(2),
}


@pytest.fixture
def read(tmp_path):
    def read(table, **options):
        text = table if isinstance(table, str) else table.to_csv(index=False)
        (tmp_path / "log.csv").write_text(text)
        return read_log(tmp_path / "log.csv", **options)

    return read


def advised(read, source):
    """The log that comes of following an error's advice to the letter."""
    with pytest.raises(InputError) as error:
        read(source)
    advice = str(error.value).rpartition("; ")[2]
    words = shlex.split(advice.rpartition("such as ")[2].removeprefix("give "))
    if words[0] == "--only":
        return read(source, only=words[1::2])
    return read(source, **{words[0][2:]: words[1]})


@pytest.mark.parametrize("fault", FAULTS)
def test_no_sensor_is_left_out_for_its_name(fault):
    for name in WORDS:
        if name == "lat" and fault in ("stuck", "noise"):  # as a coordinate may well read
            continue
        log = read_log(TABLE.assign(x=FAULTS[fault]).rename(columns={"x": name}))
        assert log.machines == ("door", "window", "shelf", name)


@given(st.lists(st.sampled_from([*WORDS, "battery", "rh"]), min_size=3, max_size=6, unique=True))
@settings(max_examples=40)
def test_renaming_sound_sensors_drops_none(names):
    table = sound(len(names), 300).set_axis(["time", *names], axis=1)
    assert read_log(table).machines == tuple(names)


OTHERS = {
    "index": STEPS,
    "Unnamed: 0": STEPS % 300,
    "status": 1 + (STEPS % 70 == 0),
    "LoggerID": 7000,
    "millis": 600_013 * STEPS,
    "received": 1_772_409_600 + 600 * STEPS,
    "lat": 51.0523,
    "power": (900 + 800 * np.sin(STEPS / 9)).round(),
    "light": (9_000 * np.sin(STEPS * np.pi / 72)).clip(0).round(),
    "humidity": (95 - 2 * X).round(),
    "p_hPa": (1_013 + 4 * np.sin(STEPS / 170)).round(1),
    "vbat": (3.1 + NOISE / 100).round(2),
    "rssi": (-70 + 3 * NOISE).round(),
    "rain": 0,
    "mean": TABLE.iloc[:, 1:].mean(axis=1).round(2),
    "Total": TABLE.iloc[:, 1:].sum(axis=1).round(2),
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_column_that_reads_as_its_name_says_is_left_out_and_named(read, name):
    log = read(table := TABLE.assign(**{name: OTHERS[name]}))
    assert log.machines == tuple(TABLE.columns[1:])
    assert [f": {name}." in note for note in log.notes] == [True]
    assert read(table, only=[name, "x"]).machines == ("x", name)


@pytest.mark.parametrize("name", ["power", "status"])
def test_a_broken_sensor_with_a_misleading_name_is_kept_with_a_note(read, name):
    (note,) = read(TABLE.assign(**{name: 0})).notes
    assert f"names suggest something else: {name}. --only" in note


def mast(units):
    wind = sound(3, 300, level=9, swing=3).set_index("time").set_axis([40, 60, 80], axis=1)
    parts = {"U{}m": wind, "U{}mStd": wind / 9, "U{}mMax": wind * 1.3, "D{}m": 300 - 9 * wind}
    table = pd.concat([part.rename(columns=name.format) for name, part in parts.items()], axis=1)
    header, rest = table.assign(LoggerID=7000, P2m=935).round(2).to_csv().split("\n", 1)
    return "\n".join([header, *["TS" + ",m/s" * 9 + ",Deg" * 3 + ",,mbar"] * units, rest])


@pytest.mark.parametrize("units", [False, True])
def test_a_mast_is_refused_with_the_option_that_picks_one_quantity(read, units):
    assert advised(read, mast(units)).machines == ("U40m", "U60m", "U80m")


def test_groups_of_names_that_read_alike_are_one_quantity():
    names = [f"{side}{n}" for side in ("in", "out") for n in range(3)]
    table = sound(6).set_axis(["time", *names], axis=1)
    table[names[:3]] += 4
    assert read_log(table).machines == tuple(names)


def test_serial_numbers_that_look_alike_are_no_quantity():
    names = [f"d{n}{letter}{n}" for letter in "ab" for n in range(3)]
    table = sound(6, 300).set_axis(["time", *names], axis=1)
    table[names[3:]] = np.random.default_rng(3).normal(size=(300, 3)).cumsum(axis=0) * [1, -1, 1]
    assert read_log(table).machines == tuple(names)


@pytest.mark.parametrize("in_turns", [False, True])
def test_stations_with_several_quantities(read, in_turns):
    rows = TABLE.melt("time", var_name="Vlinder", value_name="Temperatuur")
    rows["time"] += pd.to_timedelta(rows.index // 500, "s")
    rows.insert(1, "Vochtigheid", (95 - 2 * rows["Temperatuur"]).round())
    rows = rows.assign(Luchtdruk=101_739, Neerslag=0.0)
    log = advised(read, rows.sort_values("time") if in_turns else rows)
    assert (log.machines, log.values[3].tolist()) == (tuple(TABLE.columns[1:]), X.tolist())


def test_a_column_of_words_leaves_a_wide_table_wide(read):
    table = TABLE.drop(columns="shelf").rename(columns={"x": "table"})
    for words in np.array(["N", "E", "S"])[STEPS % 3], np.array(["a", "b", "c"])[STEPS // 200]:
        assert read(table.assign(sky=words)).machines == ("door", "window", "table")


def test_an_identifier_is_never_the_reading(read):
    rows = TABLE.set_axis(["time", 17, 93, 142, 201], axis=1).melt("time", var_name="id")
    rows = rows.assign(channel=rows.index // 500 + 1, hum=50.5, t_C=rows.pop("value"))
    log = read(rows.drop(columns="hum"))
    assert (log.machines[3], log.values[3].tolist()) == ("201", X.tolist())
    assert log.notes == ('The readings are those under "t_C", not channel.',)
    assert advised(read, rows.rename(columns={"t_C": "temp"})).columns["value"] == "temp"


@pytest.mark.parametrize(
    ("header", "names"),
    [
        (
            "z6,Port 1,Port 2,Port 3,Port 4\nTimestamps,T,T,T,T",
            "Port 1 T,Port 2 T,Port 3 T,Port 4 T",
        ),
        (
            "z6,Port 1,Port 1,Port 2,Port 2\n#,TEROS,TEROS,TEROS,TEROS\nTime,a,b,a,b",
            "Port 1 a,Port 1 b,Port 2 a,Port 2 b",
        ),
        (",Port 1,Port 2,Port 3,Port 4\ntime,a,b,c,d", "Port 1 a,Port 2 b,Port 3 c,Port 4 d"),
        (",north,,south,\ntime,a,b,a,b", "north a,north b,south a,south b"),
        ("time,north,north,south,south\n,a,b,a,b", "north a,north b,south a,south b"),
        ("Shed,on,the,left,side\ntime,a,b,c,d\n,K,K,K,K", "a,b,c,d"),
    ],
)
def test_a_header_of_two_rows(read, header, names):
    log = read(f"{header}\n{TABLE.to_csv(index=False, header=False)}")
    assert (log.machines, log.values[3].tolist()) == (tuple(names.split(",")), X.tolist())


def grafana(value, unit):
    return f"{value / 1000:.3f} {unit}" if value >= 1000 else f"{value:.0f} {unit[1:]}".strip()


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize("unit", ["kW", "K"])
def test_all_sensors_get_one_base_unit(read, unit, is_long):
    watts = (TABLE.set_index("time") * [100, 100, 100, 50]).round()
    cells = watts.map(grafana, unit=unit).reset_index()
    log = read(cells.melt("time", var_name="sensor") if is_long else cells)
    assert np.array(log.values).T.tolist() == watts.to_numpy().tolist()
    assert log.notes[0].startswith(f"Readings in {unit} are converted to")


@pytest.mark.parametrize("where", ["cells", "long", "headings", "unit", "unit_of_measurement"])
def test_fahrenheit_is_converted(read, where):
    table, units = TABLE.assign(x=X * 1.8 + 32).set_index("time"), np.array(["°C"] * 3 + ["°F"])
    if where == "headings":
        table.columns = [f"{name} ({unit})" for name, unit in zip(table, units, strict=True)]
    elif "unit" not in where:
        table = table.astype(str) + [f" {unit}" for unit in units]
    table = table.reset_index()
    if where not in ("cells", "headings"):
        table = table.melt("time", var_name="sensor")
    if "unit" in where:
        table[where] = units.repeat(500)
    log = read(table)
    np.testing.assert_allclose(log.values[3], X)
    assert log.notes == ("Readings in °F are converted to °C.",)


def test_one_unit_is_kept_and_unrelated_ones_are_refused(read):
    cells = TABLE.set_index("time").astype(str) + " kPa"
    assert read(cells.reset_index()).values[3].tolist() == X.tolist()
    cells["x"] = X.astype(str).add(" psi").to_numpy()
    with pytest.raises(InputError, match="different units, such as door in kPa, x in psi"):
        read(cells.reset_index())
    assert advised(read, cells.reset_index()).machines == ("door", "window", "shelf")


@pytest.mark.parametrize(
    ("name", "first", "count"),
    [("mast.csv", "Spd80mN", 6), ("stations-all-quantities.csv.gz", "vlinder01", 7)],
)
def test_the_advice_on_real_logs(traces, name, first, count):
    log = advised(read_log, traces.parent / "cases" / name)
    assert (log.machines[0], len(log.machines)) == (first, count)


@pytest.mark.parametrize(
    ("header", "factor", "shift"),
    [
        ("time,a (C),b (C),c (C),d (F)", 1.8, 32),
        ("time,a (*C),b (*C),c (*C),d (*F)", 1.8, 32),
        ("time,a,b,c,d\n,C,C,C,F", 1.8, 32),
        ("time,a (°C),b (°C),c (°C),d [K]", 1, 273.15),
        ("time,a (mm),b (mm),c (mm),d (cm)", 0.1, 0),
        ("time,T (A),T (B),T (C),T (F)", 1, 0),
        ("time,room (N),room (S),room (A),room (W)", 1, 0),
    ],
)
def test_a_unit_in_a_heading_is_converted_and_a_label_is_not(read, header, factor, shift):
    rows = TABLE.assign(x=X * factor + shift).to_csv(index=False, header=False)
    assert read(f"{header}\n{rows}").values[3] == pytest.approx(X.to_numpy())


def test_a_switch_is_no_sensor(read):
    log = read(TABLE.assign(pump="false"))
    assert log.machines == tuple(TABLE.columns[1:])
    assert "pump" in log.notes[0]


def test_a_heading_no_is_no_switch(read):
    time = TABLE["time"].dt
    calendar = {part: getattr(time, part) for part in ("year", "month", "day", "hour", "minute")}
    log = read(pd.DataFrame({"No": STEPS, **calendar}).join(TABLE.drop(columns="time")))
    assert log.machines == tuple(TABLE.columns[1:])
