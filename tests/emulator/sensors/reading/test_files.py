"""Logs as people keep them: in several files, packed, or in another format than CSV."""

import gzip
import io
import json
import sys
import zipfile
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditfleet.sensors.reading import files, sheet
from banditfleet.sensors.reading.log import read_log
from banditfleet_core.errors import InputError
from tests.support.sensor_logs import sound

NAMES = ["east", "north", "south"]
TABLE = sound(3, 432).set_axis(["time", *NAMES], axis=1)
DAYS = {str(day): rows for day, rows in TABLE.groupby(TABLE["time"].dt.date)}
UNIX = (TABLE["time"] - pd.Timestamp(0)).dt.total_seconds()


def csv(table, **options):
    return table.to_csv(index=False, **options).encode()


def own(table, name, **more):
    return table[["time"]].assign(temp=table[name], **more)


def zipped(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def workbook(sheets, title=None):
    with pd.ExcelWriter(data := io.BytesIO(), engine="openpyxl") as writer:
        for name, table in sheets.items():
            table.to_excel(writer, sheet_name=name, index=False, startrow=2 * bool(title))
            if title:
                writer.sheets[name]["A1"] = title
    return data.getvalue()


def json_lines(table):
    return table.astype({"time": str}).to_json(orient="records", lines=True).encode()


def messages(line, table=TABLE):
    rows = table.assign(time=UNIX).melt("time").sort_values("time", kind="stable")
    text = (
        line.replace("$t", f"{t:.9f}").replace("$n", n).replace("$v", str(v))
        for t, n, v in rows.values
    )
    return "".join(f"{each}\n" for each in text).encode()


@pytest.fixture
def folder(tmp_path_factory):
    def folder(contents):
        root = tmp_path_factory.mktemp("logs")
        for name, data in contents.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(data)
        return root

    return folder


def assert_whole(log, names=NAMES, table=TABLE):
    assert log.machines == tuple(names)
    for name, times, values in zip(NAMES, log.times, log.values, strict=True):
        rows = table.dropna(subset=name)
        assert times.tolist() == rows["time"].dt.as_unit("ns").astype("int64").tolist()
        assert values.tolist() == rows[name].tolist()


FORMATS = {
    "log.csv.gz": lambda table: gzip.compress(csv(table)),
    "log.zip": lambda table: zipped({"a/log.csv": csv(table), "__MACOSX/a/._log.csv": b"\0\5"}),
    "log.jsonl": json_lines,
    "long.jsonl.gz": lambda table: gzip.compress(json_lines(table.melt("time"))),
    "log.xlsx": lambda table: workbook({"Log": table}, title="Greenhouse 2"),
    "log.parquet": lambda table: table.set_index("time").to_parquet(),
    "mqtt.log": lambda table: messages('$t;$n;{"t":$v}', table).replace(b"nan", b"null"),
}


@pytest.mark.parametrize("name", FORMATS)
@given(seed=st.integers(0, 999))
@settings(max_examples=3)
def test_every_format_gives_the_same_log(folder, name, seed):
    table = sound(3, 40, seed=seed).set_axis(TABLE.columns, axis=1)
    table.loc[1 + seed % 39, "north"] = np.nan
    path = folder({name: FORMATS[name](table)}) / name
    assert_whole(log := read_log(path), table=table)
    assert (log.name, log.files) == (name, (path,))


@pytest.mark.parametrize(
    "name",
    [
        "{sensor}-{day}.csv",
        "{day}_{sensor}.csv",
        "{sensor}/{day}.csv",
        "{sensor}/LOG{n}.TXT",
        "{day}/{sensor}.csv",
        "{sensor}/2026/03/0{n}.csv",
        "{sensor}_00{n}.csv",
    ],
)
def test_a_file_for_each_sensor_and_day(folder, name):
    contents = {
        name.format(sensor=sensor, day=day, n=n): csv(own(rows, sensor))
        for n, (day, rows) in enumerate(DAYS.items())
        for sensor in NAMES
    }
    assert_whole(log := read_log(folder(contents)))
    assert (len(log.files), log.notes) == (9, ())
    assert log.times[0] is log.times[1]
    assert_whole(read_log(folder({"all.zip": zipped(contents)}) / "all.zip"))


@given(st.lists(st.integers(1, 431), min_size=1, max_size=3), st.integers(0, 200), st.booleans())
@settings(max_examples=15)
def test_a_log_cut_into_overlapping_files_is_the_same(folder, cuts, overlap, is_long):
    edges = [0, *sorted({*cuts}), len(TABLE)]
    pieces = [TABLE[start : end + overlap] for start, end in pairwise(edges)]
    pieces = [piece.melt("time", var_name="sensor") if is_long else piece for piece in pieces]
    assert_whole(read_log(folder({f"{'zyxw'[n]}.csv": csv(p) for n, p in enumerate(pieces)})))


def test_files_with_several_quantities_name_the_option_that_picks_one(folder):
    more = {"hum": 50.5, "inlet": np.where(TABLE.index % 50, "Sample", "Zero")}
    paths = sorted(folder({f"{n}.csv": csv(own(TABLE, n, **more)) for n in NAMES}).iterdir())
    for options in {}, {"only": "*"}:
        with pytest.raises(InputError, match=r"^3 files: .* one sensor's.*; give --value temp$"):
            read_log(paths, **options)
    assert_whole(log := read_log(paths, value="temp"))
    assert (log.name, log.files) == ("3 files", tuple(paths))
    assert_whole(read_log(paths, only="te*"))
    assert read_log(paths, value="temp", only="*th").machines == ("north", "south")
    assert read_log(paths, only=["*th", "temp"]).machines == ("north", "south")
    assert read_log(paths, only=["temp", "hum"]).machines[:2] == ("east temp", "east hum")
    with pytest.raises(InputError, match=r'no column "tmp" among .* give --value temp'):
        read_log(paths, value="tmp")


def test_what_sensors_files_hold_beside_their_readings(folder):
    more = {
        "id": 7,
        "n": TABLE.index,
        "battery": 3.1,
        "quality": np.where(TABLE.index % 50, "a", "b"),
    }
    assert_whole(log := read_log(folder({f"{n}.csv": csv(own(TABLE, n, **more)) for n in NAMES})))
    assert "Left out of the files: battery, id, n." in log.notes[-1]


def test_headings_that_tell_the_sensors_apart_name_them(folder):
    one, two = TABLE[["time", "east", "north"]].assign(vbat=3.1), TABLE[["time", "south"]]
    assert_whole(read_log(folder({"1.csv": csv(one), "2.csv": csv(two.assign(vbat=2.9))})))


def test_sensors_that_mostly_read_alike_are_not_one(folder):
    rain = TABLE.assign(**{n: (TABLE.index % 100 == 0) * (at + 1.5) for at, n in enumerate(NAMES)})
    assert_whole(read_log(folder({f"{n}.csv": csv(own(rain, n)) for n in NAMES})), table=rain)


@pytest.mark.parametrize("form", ["%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M", "%y/%m/%d %H:%M", "%H:%M:%S"])
def test_one_days_date_is_settled_by_the_other_files_or_by_its_name(folder, form):
    contents = {f"{day}.csv": csv(rows, date_format=form) for day, rows in DAYS.items()}
    assert_whole(read_log(folder(contents)))


def test_files_in_different_units_and_zones(folder):
    contents = {f"{n}.csv": csv(own(TABLE, n), date_format="%F %TZ") for n in NAMES}
    later = TABLE.assign(time=TABLE["time"] + pd.Timedelta("2h"))
    contents["north.csv"] = csv(own(later, "north"), date_format="%F %T+02:00")
    assert_whole(read_log(folder(contents)))
    contents["north.csv"] = csv(own(later, "north"))
    with pytest.raises(InputError, match=r"north.csv: its times have no zone, .* --zone"):
        read_log(folder(contents))
    assert_whole(read_log(folder(contents), zone="+02:00"))
    contents["north.csv"] = csv(own(TABLE, "north").assign(time=TABLE.index * 600))
    with pytest.raises(InputError, match=r"north.csv: its times begin on 1970-01-01"):
        read_log(folder(contents))


def test_what_else_lies_in_a_folder_is_passed_over(folder):
    root = folder(
        {
            "log.csv": csv(TABLE),
            **dict.fromkeys(
                [".old.csv", ".git/x.csv", "page.html", "README"], b"time,x\n2026-03-02,1"
            ),
            "flags.csv": b"time,sensor,value,flag\n0,west,1.5,1\n0,top,1.5,1",
            "places.csv": b"sensor,height\neast,2\n",
            "empty.csv": b"",
            "log.bak": b"",
        }
    )
    assert_whole(log := read_log(root))
    passed = sorted(note.partition(": ")[0].rpartition("/")[2] for note in log.notes)
    assert passed == ["empty.csv", "flags.csv", "log.bak", "places.csv"]
    assert root / "flags.csv" not in log.files
    assert_whole(read_log([root / "flags.csv", root / "log.csv", root / "log.csv"]))
    assert read_log(root / "flags.csv").machines == ("west", "top")
    with pytest.raises(InputError, match=r"places.csv: judge needs times"):
        read_log([root / "log.csv", root / "places.csv"])


def test_a_note_on_one_of_several_files_names_it(folder):
    contents = {f"{day}.csv": csv(rows) for day, rows in DAYS.items()}
    contents["2026-03-03.csv"] += b"2026-03-03 23:59"
    (note,) = read_log(folder(contents)).notes
    assert note.endswith("2026-03-03.csv: Skipped 1 row with too few cells, at line 146.")


def test_a_workbooks_sheets_are_like_files(folder):
    def read(sheets):
        return read_log(folder({"log.xlsx": workbook(sheets, title="Shed")}) / "log.xlsx")

    about = pd.DataFrame({"Made by": ["me"]})
    assert_whole(read({"About": about, **{name: own(TABLE, name) for name in NAMES}}))
    assert_whole(read(DAYS))
    apart = TABLE.assign(date=TABLE["time"].dt.normalize(), time=TABLE["time"].dt.time)
    assert_whole(read({"Log": apart[["date", "time", *NAMES]]}))


def test_json_lines_may_be_nested_and_damaged(folder):
    rows = [
        {"at": {"unix": t}, "air": dict(zip(NAMES, v, strict=True))}
        for t, v in zip(UNIX, TABLE[NAMES].values, strict=True)
    ]
    lines = [*map(json.dumps, rows), "", '{"a":' * 5_000, '{"\\ud800":1}', '{"at": {"un']
    log = read_log(folder({"log.json": "\n".join(lines).encode()}))
    assert_whole(log, [f"air.{name}" for name in NAMES])
    assert log.notes == ("Skipped 3 rows with damaged JSON, at lines 434, 435, 436.",)


CHATTER = b"""1772409600.1;zigbee2mqtt/bridge/state;{"state":"online"}
1772409600.2;tele/east/LWT;Online
1772409600.3;zigbee2mqtt/bridge/devices;[{"ieee":"0x1;2"}]
1772409600.4;camera/still;\xff\x00\xd8
1772409600.5;cleared;
1772409600.6;homeassistant/sensor/east/config;{
  "expire_after": 60
}
"""
TASMOTA = (
    '$t;tele/$n/SENSOR;{"Time":"2026-03-02T00:00:00","AM2301":{"Temperature":$v,"Humidity":5}}\n'
    '$t;tele/$n/STATE;{"UptimeSec":9,"Heap":25,"POWER":"ON","Wifi":{"RSSI":70}}'
)


@pytest.mark.parametrize(
    ("line", "topic", "advice"),
    [
        ('$t;z/$n Büro;{"battery":90,"temperature":$v,"linkquality":7}', "z/{} Büro", None),
        ('$t;z/$n;{"humidity":50,"temperature":$v,"x":null}', "z/{}", "value temperature"),
        (TASMOTA, "tele/{}/SENSOR", "value Temperature"),
        ("$t;$n/sensor/temp/state;$v\n$t;$n/status;online", "{}/sensor/temp/state", None),
        ("$t;$n/temp;$v\n$t;$n/humidity;50.5", "{}/temp", "only '*temp*'"),
    ],
    ids=["Zigbee2MQTT", "two keys", "Tasmota", "ESPHome", "two topics"],
)
def test_mqtt_messages(folder, line, topic, advice):
    path, options = folder({"mqtt.txt": CHATTER + messages(line)}) / "mqtt.txt", {}
    if advice:
        with pytest.raises(InputError) as error:
            read_log(path)
        assert str(error.value).endswith(f" --{advice}")
        options = dict([advice.replace("'", "").split()])
    assert_whole(read_log(path, **options), [topic.format(name) for name in NAMES])


@pytest.mark.parametrize("separator", "\t|, ")
def test_mqtt_messages_with_another_separator(folder, separator):
    line = separator.join(["$t", "home/$n", '{"temperature": $v, "battery": 90}'])
    log = read_log(folder({"mqtt.txt": messages(line)}) / "mqtt.txt")
    assert_whole(log, [f"home/{name}" for name in NAMES])


def test_a_key_is_picked_by_its_last_parts(folder):
    rows = zip(UNIX, TABLE[NAMES].values, strict=True)
    lines = (
        f"{t};shed;{json.dumps({n: {'T': x} for n, x in zip(NAMES, v, strict=True)})}\n"
        for t, v in rows
    )
    root = folder({"log": "".join(lines).encode() + b'1772409600;shed;{"east":{"T"'})
    assert_whole(log := read_log(root), [f"shed {name}.T" for name in NAMES])
    assert log.notes == ("Skipped 1 row with damaged JSON, at line 433.",)
    assert read_log(root, value="east.T").machines == ("shed",)
    with pytest.raises(InputError, match=r'no payload has a number under "x".* give --value T$'):
        read_log(root, value="x")


def test_json_may_hold_infinity(folder):
    extra = b'{"time": "2026-03-05 00:00", "north": Infinity, "south": 1e999}'
    assert_whole(read_log(folder({"log": json_lines(TABLE) + extra})))


def encrypted():
    data = bytearray(zipped({"log.csv": csv(TABLE)}))
    data[data.rindex(b"PK\1\2") + 8] |= 1
    return bytes(data)


BAD = {
    "cut.gz": (lambda: gzip.compress(csv(TABLE))[:-99], "not a gzip file .* copy it again"),
    "cut.zip": (lambda: zipped({"log.csv": csv(TABLE)})[:-99], "not a zip file"),
    "cut.parquet": (lambda: TABLE.to_parquet()[:-99], "not a Parquet file"),
    "hollow.xlsx": (lambda: zipped({"xl/workbook.xml": b"<"}), "not a workbook"),
    "cut.xls": (lambda: b"\xd0\xcf\x11\xe0" * 99, "not a workbook"),
    "book.ods": (lambda: zipped({"mimetype": b"x"}), "save it as .xlsx or CSV"),
    "locked.zip": (encrypted, "encrypted; unpack it"),
    "empty.zip": (lambda: zipped({}), "there is no log"),
    "bomb.gz": (lambda: gzip.compress(bytes(10**6)), "unpacked: larger than 100,000 bytes"),
    "bomb.zip": (lambda: zipped({f"{n}.csv": bytes(60_000) for n in "ab"}), "unpacked: larger"),
    "bomb.parquet": (lambda: pd.DataFrame({"a": np.zeros(10**5)}).to_parquet(), "larger than"),
    "deep.gz": (lambda: gzip.compress(gzip.compress(gzip.compress(gzip.compress(b"")))), "unpack"),
    "deep.jsonl": (lambda: b'{"a":' * 9_000, "line 1: no whole JSON object of up to 20 levels"),
    "array.json": (lambda: json.dumps([{"a": 1}], indent=2).encode(), "write one on each line"),
    "flat.json": (lambda: b'[{"a": 1}]', "write one on each line"),
    "words.log": (lambda: b'1772409600;a/b;{"a":"x"}', "no payload holds a number"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_fix(folder, monkeypatch, name):
    content, message = BAD[name]
    monkeypatch.setattr(sheet, "MAX_BYTES", 100_000)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_log(folder({name: content()}) / name)


def test_too_few_files_or_too_many(folder, monkeypatch):
    for source in folder({}), folder({"page.html": b""}), []:
        with pytest.raises(InputError, match="there is no log; name a file"):
            read_log(source)
    monkeypatch.setattr(files, "MAX_FILES", 2)
    with pytest.raises(InputError, match="more than 2 files"):
        read_log(folder({f"{day}.csv": csv(rows) for day, rows in DAYS.items()}))


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("log.xlsx", "openpyxl", "excel"), ("log.parquet", "pyarrow.parquet", "parquet")],
)
def test_a_missing_package_is_named(folder, monkeypatch, name, module, extra):
    root = folder({name: FORMATS[name](TABLE[:9])})
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"{name}: .*pip install 'banditfleet\[{extra}\]'$"):
        read_log(root)


@pytest.mark.parametrize("name", FORMATS)
@given(at=st.floats(0, 1), cut=st.integers(0, 30), junk=st.binary(max_size=12))
@settings(max_examples=12)
def test_damage_is_read_or_refused(folder, name, at, cut, junk):
    data = FORMATS[name](TABLE[:12])
    at = int(at * len(data))
    with suppress(InputError):
        read_log(folder({name: data[:at] + junk + data[at + cut :]}))


def test_real_files_of_one_sensor_each(traces):
    paths = sorted((traces.parent / "cases").glob("unit-?.csv"))
    with pytest.raises(InputError, match=r"give --value 'TEMP \(°C\)'$"):
        read_log(paths)
    log = read_log(paths, value="TEMP (°C)")
    assert (log.machines, log.values[0][0]) == (("unit-1", "unit-2", "unit-3"), 24.8)
    assert f"{log.moment(log.times[0][0]):%F}" == "2019-08-01"


def assert_table(log, names=NAMES):
    assert sorted(log.machines) == names
    for name, column in zip(names, NAMES, strict=True):
        assert log.values[log.machines.index(name)] == pytest.approx(TABLE[column].to_numpy())


def test_rotated_logs(folder):
    ends = zip([".2", ".1", ""], DAYS.values(), strict=True)
    logs = {f"{name}.log{end}": csv(own(day, name)) for end, day in ends for name in NAMES}
    assert_table(read_log(folder(logs)))


def test_a_sensor_may_be_named_like_a_licence_and_a_list_of_sensors_is_no_log(folder):
    names = ["license-office", "north", "south"]
    logs = {f"{a}.csv": csv(own(TABLE, b)) for a, b in zip(names, NAMES, strict=True)}
    listed = b"name,installed,height\nnorth,2025-01-01,2\nsouth,2025-02-03,3\n"
    assert_table(log := read_log(folder({**logs, "sensors.csv": listed})), names)
    assert "sensors.csv: one row for each name" in log.notes[0]


def test_a_log_with_flags_of_its_own_is_read(folder):
    rows = TABLE.melt("time", var_name="sensor")
    logs = {"a.csv": csv(rows[:432].assign(flag=0)), "b.csv": csv(rows[432:])}
    assert_table(read_log(folder(logs)))


@pytest.mark.parametrize("first", [1970, 1990, 2000])
def test_files_of_many_years_have_no_unset_clock(folder, first):
    table = TABLE.assign(time=pd.date_range(str(first), periods=432, freq="10D"))
    years = table.groupby(table["time"].dt.year)
    assert_table(read_log(folder({f"{year}.csv": csv(rows) for year, rows in years})))


def test_a_sensors_file_may_have_a_column_of_units(folder):
    tables = {name: own(TABLE, name, Unit="C") for name in NAMES}
    tables["east"] = tables["east"].assign(temp=TABLE["east"] * 1.8 + 32, Unit="F")
    assert_table(read_log(folder({f"{name}.csv": csv(each) for name, each in tables.items()})))


def test_advice_names_no_counter(folder):
    millis = 1_163 * np.arange(432)
    tables = {name: TABLE[["time"]].assign(millis=millis, temp=TABLE[name]) for name in NAMES}
    with pytest.raises(InputError, match=r"give --value 'column 3'$"):
        read_log(folder({f"{name}.csv": csv(each, header=False) for name, each in tables.items()}))


def test_sensors_that_share_a_topic(folder):
    events = messages('$t;rtl_433/events;{"id": "$n", "channel": 1, "temperature_C": $v}')
    assert_table(read_log(folder({"mqtt.log": events}), machine="id"))
    payloads = TABLE[NAMES].to_dict("records")
    lines = (f"{t};home;{json.dumps(each)}\n" for t, each in zip(UNIX, payloads, strict=True))
    assert_table(read_log(folder({"mqtt.log": "".join(lines).encode()})))


def test_a_quantity_is_picked_by_the_end_of_a_topics_level(folder):
    lines = messages("$t;$n_temperature/state;$v\n$t;$n_humidity/state;50")
    log = read_log(folder({"mqtt.log": lines}), value="temperature")
    assert_table(log, [f"{name}_temperature/state" for name in NAMES])


def test_tasmotas_unit_is_converted(folder):
    line = '$t;$n;{"AM2301": {"Temperature": $v}, "TempUnit": "$u"}'
    hot = messages(line.replace("$u", "F"), TABLE[["time"]].assign(east=TABLE["east"] * 1.8 + 32))
    others = messages(line.replace("$u", "C"), TABLE.drop(columns="east"))
    assert_table(read_log(folder({"mqtt.log": hot + others})))


def test_words_that_vary_in_a_stations_file_name_no_sensors(folder):
    wind = np.random.default_rng(0).choice(["N", "NNW", "NW", "W"], 432)
    logs = {f"{n}.csv": csv(own(TABLE, n, pm10=UNIX % 7, wd=wind, station=n)) for n in NAMES}
    assert_table(read_log(folder(logs), value="temp"))


def test_each_file_of_a_folder_is_read_by_its_own_habits(folder):
    first, second, third = DAYS.values()
    german = csv(second, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M")
    american = csv(third[["time", *NAMES[::-1]]], quoting=1, date_format="%b %d %Y %I:%M %p")
    contents = {"1.csv": csv(first), "2.csv": b"Logger 7\n" + german, "3.csv": american}
    assert_whole(read_log(folder(contents)))


def test_a_cell_may_be_longer_than_the_csv_module_allows(folder):
    table = TABLE.assign(remark=["x" * 200_000 if row == 100 else "" for row in TABLE.index])
    assert_whole(read_log(folder({"log.csv": csv(table)})))


def test_a_message_may_take_several_lines_and_have_text_after_it(folder):
    text = "".join(
        f'{time};{name};{{\n"t": {value}}} retained\n'
        for name in NAMES
        for time, value in zip(UNIX, TABLE[name], strict=True)
    )
    log = read_log(folder({"log": f'cut\n{text}{UNIX[0]};east;{{"t":\n'.encode()}))
    assert_whole(log)
    assert log.notes == ("Skipped 1 row with damaged JSON, at line 2594.",)
