import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditfleet.sensors.reading.log import read_log
from banditfleet_core.errors import InputError

TIMES = [datetime(2024, 3, 13, 11, 30) + timedelta(minutes=30 * n) for n in range(30)]
ROWS = [(time, 20.5 + n / 4, -3.25 - n, 1200.5 + n) for n, time in enumerate(TIMES)]


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "log.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_log(tmp_path / "log.csv", **options)

    return read


def wide(header="time,a,b,c", row="{t},{a},{b},{c}", rows=ROWS):
    lines = (
        row.format(t=t, n=n, u=int(t.replace(tzinfo=UTC).timestamp()), a=a, b=b, c=c)
        for n, (t, a, b, c) in enumerate(rows, 1)
    )
    return "\n".join([header, *lines, ""])


def long(header="time,sensor,value", row="{t},{m},{v}", names="abc"):
    cells = ((m, r[0], r[place]) for place, m in enumerate(names, 1) for r in ROWS)
    return "\n".join([header, *(row.format(m=m, t=t, v=v) for m, t, v in cells), ""])


def assert_whole(log, names="abc"):
    assert log.machines == tuple(names)
    for place, (times, values) in enumerate(zip(log.times, log.values, strict=True), 1):
        assert [log.moment(ns).replace(tzinfo=None) for ns in times] == TIMES
        assert values.tolist() == [row[place] for row in ROWS]


INFLUX = (
    "#group,false,false,true,false,false,true,true\n"
    "#datatype,string,long,dateTime:RFC3339,dateTime:RFC3339,double,string,string\n"
    "#default,_result,,,,,,\n,result,table,_start,_time,_value,_field,room"
)
INFLUX_ROW = ",,0,2024-03-01T00:00:00Z,{t:%FT%T}Z,{v},temp,{m}"
TOA5 = (
    '"TOA5","shed","CR300","1","os","x.CR300","1","Air"\n"TIMESTAMP","RECORD","a","b","c"\n'
    '"TS","RN","degC","degC","degC"\n"","","Avg","Avg","Avg"'
)
SAVED_BY = {
    "hand, wide": wide(),
    "hand, long": long(),
    "hand, in any order": wide(rows=ROWS[::-1]),
    "hand, under odd headings": long("wer;wann;wieviel", "{m};{t};{v}"),
    "Home Assistant": long("entity_id,state,last_changed", "{m},{v},{t:%FT%T}.000Z"),
    "InfluxDB": long(INFLUX, INFLUX_ROW),
    "InfluxDB 1": long("name,time,host,value", "air,{t:%FT%T}Z,{m},{v}"),
    "ThingSpeak": wide(
        "created_at,entry_id,a,b,c,field4,latitude,longitude,elevation,status",
        "{t} UTC,{n},{a},{b},{c},,,,,",
    ),
    "ThingSpeak, in a zone": wide("created_at,entry_id,a,b,c", "{t} CET,{n},{a},{b},{c}"),
    "Grafana": wide('sep=,\r\n"Time","a","b","c"', "{t},{a} °C,{b} °C,{c} °C"),
    "Grafana, raw": wide(row="{u}000,{a},{b},{c}"),
    "Campbell": wide(TOA5, '"{t}",{n},{a},{b},{c}'),
    "HOBO": wide(
        '"Plot Title: creek"\n"#","Date Time, GMT-07:00","a","b","c","Stopped"',
        "{n},{t:%m/%d/%y %I:%M:%S %p},{a},{b},{c},",
    ),
    "a logger with a preamble": wide(
        "Start,2024-03-13 11:30\nInterval,1800\n\nDate,Time,a,b,c",
        "{t:%d/%m/%Y,%H:%M},{a},{b},{c},",
    ),
    "a logger with spaces": wide("when a b c", "{u}  {a}  {b}  {c}"),
    "a logger with digits": wide(row="{t:%Y%m%d%H%M%S},{a},{b},{c}"),
    "a weather station": wide(
        "Year,Month,Day,Hour,Minute,a,b,c", "{t:%Y,%-m,%-d,%-H,%-M},{a},{b},{c}"
    ),
    "a file's name": wide(row="{t:%F_%H-%M-%S},{a},{b},{c}"),
    "a file's name in digits": wide(row="{t:%Y%m%d_%H%M%S},{a},{b},{c}"),
    "a clock in digits": wide(row="{t:%F %H%M},{a},{b},{c}"),
    "all in digits": wide(row="{t:%Y%m%d %H%M},{a},{b},{c}"),
    "a date in digits": wide(row="{t:%Y%m%d %T},{a},{b},{c}"),
    "a date in digits, apart": wide("date,time,a,b,c", "{t:%Y%m%d,%T},{a},{b},{c}") + ",,,,\n",
    "hand, in France": wide(row="{t:%d/%m/%Y %Hh%M},{a},{b},{c}"),
    "hand, in Quebec": wide("date,heure,a,b,c", "{t:%F,%-H h %M},{a},{b},{c}"),
    "a clock with units": wide(row="{t:%F %Hh%Mm%Ss},{a},{b},{c}"),
    "Excel in Finland": wide("Aika;a;b;c", "{t:%-d.%-m.%Y %-H.%M};{a};{b};{c}"),
    "ctime": wide(row="{t:%a %b %d %T %Y},{a},{b},{c}"),
    "an offset": wide(row="{t:%FT%T}+05:30,{a},{b},{c}"),
    "nanoseconds": wide(row="{u}000000000,{a},{b},{c}"),
    "Excel in Germany": wide("Zeit;a;b;c", "{t:%d/%m/%Y %H:%M};{a};{b};{c:_}")
    .translate(str.maketrans("._/", ",.."))
    .encode("cp1252"),
    "Excel with thousands": wide(row='{t:%-m/%-d/%Y %-H:%M},{a},{b},"{c:,}"'),
    "Excel as Unicode text": wide().replace(",", "\t").encode("utf-16"),
    "Excel with its own days": re.sub(
        r"\d{10}", lambda unix: f"{int(unix[0]) / 86400 + 25569:.8f}", wide(row="{u},{a},{b},{c}")
    ),
}


@pytest.mark.parametrize("program", SAVED_BY)
def test_every_program_gives_the_same_log(read, program):
    log = read(SAVED_BY[program])
    assert_whole(log)
    left_out = {
        "InfluxDB": ["not table."],
        "ThingSpeak": ["label the rows: entry_id.", "hold no number: field4."],
        "ThingSpeak, in a zone": ["label the rows: entry_id."],
        "Campbell": ["label the rows: RECORD."],
        "HOBO": ["hold no number: Stopped.", "label the rows: #."],
    }
    for note, words in zip(log.notes, left_out.get(program, []), strict=True):
        assert words in note


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("installed,date,time,a,b,c", "20230101,{t:%F,%T},{a},{b},{c}"),
        ("ts,uptime,a,b,c", "{u},{n}h00m,{a},{b},{c}"),
    ],
)
def test_what_only_looks_like_a_date_or_a_clock_is_not_the_time(read, header, row):
    assert_whole(read(wide(header, row), only="[abc]"))


def test_names_may_be_numbers_or_missing(read):
    assert_whole(read(long("t,unit,x", names=["01", "02", "7"])), ["01", "02", "7"])
    assert_whole(read(wide("time,1,2,3")), "123")
    assert_whole(read(wide("").lstrip()), ["column 2", "column 3", "column 4"])
    assert_whole(read(wide("time,mean,mean,mean")), ["mean", "mean (2)", "mean (3)"])
    many = read(wide("time" + ",mean" * 6, "{t}" + ",{a},{b},{c}" * 2))
    assert many.machines == ("mean", *(f"mean ({n})" for n in range(2, 7)))


@pytest.mark.parametrize(
    ("header", "cells", "names"),
    [
        ("host,location", ["pi1,a", "pi1,b", "pi2,c"], "abc"),
        ("floor,place", ["up,a", "up,b", "down,c"], "abc"),
        ("device,channel", ["x,1", "x,2", "y,1"], ["x 1", "x 2", "y 1"]),
        ("device,port", ["x,l", "x,r", "y,l"], ["x l", "x r", "y l"]),
    ],
)
def test_the_sensors_of_one_device_are_kept_apart(read, header, cells, names):
    assert_whole(read(long(f"time,{header},value", names=cells)), names)


def test_columns_may_be_joined_to_name_the_sensors(read):
    text = long("time,x,y,value", names=["p,l", "p,r", "q,l"])
    assert_whole(read(text, machine="x+y"), ["p l", "p r", "q l"])


def test_logs_side_by_side_keep_their_own_times(read):
    pairs = zip(ROWS, ROWS[::-1], strict=True)
    rows = "".join(f"{t},{a},{u},{b},{c}\n" for (t, a, _, _), (u, _, b, c) in pairs)
    assert_whole(read("Time,a,Time,b,c\n" + rows))


def test_a_second_column_of_times_that_all_share_is_no_clock_of_its_own(read):
    assert_whole(read(wide("time,received,a,b,c", "{t},2030-01-01 00:00,{a},{b},{c}")))


def test_elapsed_time_is_counted_on_after_a_restart(read):
    rows = [(1_000 * (n % 20), *row[1:]) for n, row in enumerate(ROWS)]
    log = read("millis,a,b,c\n" + "".join(f"{t},{a},{b},{c}\n" for t, a, b, c in rows))
    assert log.times[0].tolist() == [n * 10**9 for n in range(30)]
    assert log.values[0].tolist() == [row[1] for row in ROWS]


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", "Entrée,Séjour,Grenier à blé"),
        ("cp1252", "T1(°C),T2(°C),T3(°C)"),
        ("cp1251", "Кухня,Подвал,Чердак"),
        ("cp932", "台所,地下室,屋根裏"),
        ("utf-8", "a→b,m³ ±½,부엌 T℃"),
    ],
)
def test_encodings(read, encoding, names):
    assert_whole(read(wide(f"time,{names}").encode(encoding)), names.split(","))


def test_data_frames():
    frame = pd.DataFrame(ROWS, columns=["when", *"abc"])
    for form in frame, frame.set_index("when"), frame.melt("when"), frame.astype(str):
        assert_whole(read_log(form))
    assert_whole(read_log(frame.set_index("when").tz_localize("Asia/Tokyo").rename_axis(None)))


def test_what_is_skipped_is_told_with_its_line(read):
    text = wide(rows=ROWS[:20]) + f"{TIMES[19]},1,2,3,4,5\n1970-01-01 00:00:00,1,2,3\n"
    text += wide(rows=ROWS[20:]) + f"{TIMES[0]},err,,\nTotal,1,2,3\n{TIMES[0]},2"
    log = read(text)
    assert_whole(log)
    assert log.notes == (
        "Skipped 1 row with too many cells, at line 22.",
        "Skipped 1 row with too few cells, at line 37.",
        "Skipped 2 rows with no time, or one far from all others, at lines 23, 36.",
        "Skipped 1 cell with no number, at line 35.",
    )


def test_the_order_of_day_and_month(read):
    def early(count):
        rows = [(time - timedelta(days=9), *rest) for time, *rest in ROWS[:count]]
        return wide(row="{t:%d/%m/%Y %H:%M},{a},{b},{c}", rows=rows)

    with pytest.raises(InputError, match="in 04/03/2024; give --time day-first or --time month-"):
        read(early(10))
    for time, month in ("day-first", 3), ("time:month-first", 4):
        log = read(early(10), time=time)
        assert log.moment(log.times[0][0]).month == month
    log = read(early(30))
    assert log.moment(log.times[0][0]) == datetime(2024, 3, 4, 11, 30)
    assert "read day first, which makes the days consecutive" in log.notes[0]


@pytest.mark.parametrize(("heading", "form"), [("clock", "{t:%T}"), ("millis", "{n}800000")])
def test_times_with_no_date(read, heading, form):
    steps = np.diff(read(wide(f"{heading},a,b,c", form + ",{a},{b},{c}")).times[0])
    assert set(steps) == {(1800 if heading == "clock" else 1000) * 10**9}


@pytest.mark.parametrize(
    "stamps",
    [
        ("2024-03-30T12:00:00+01:00", "2024-03-31T12:00:00+02:00"),
        ("30/03/2024 12:00 CET", "31/03/2024 12:00 CEST"),
    ],
)
def test_times_come_back_in_the_files_own_summer_time(read, stamps):
    log = read("time,a\n" + "".join(f"{stamp},1.5\n" for stamp in stamps))
    assert [f"{log.moment(ns):%H%z}" for ns in log.times[0]] == ["12+0100", "12+0200"]


@pytest.mark.parametrize(
    ("header", "time_format"),
    [
        ("time", "%y/%m/%d %H:%M"),  # which would be read as day, month, year
        ("time", "%y%m%d%H%M"),  # which would be read as Unix time
        ("wanneer", "%d-%m-%Y om %Hu%M"),
        ("wanneer", "%d%b%Y:%H:%M:%S"),
        ("date,time", "%y/%m/%d,%H:%M"),
    ],
)
def test_a_time_format_reads_unusual_times(read, header, time_format):
    text = wide(f"{header},a,b,c", f"{{t:{time_format}}},{{a}},{{b}},{{c}}")
    assert_whole(log := read(text, time_format=time_format.replace(",", " ")))
    assert (log.zone, log.notes) == (None, ())


def test_a_time_format_covers_joined_columns_long_logs_and_data_frames(read):
    text = wide("year,day,clock,a,b,c", "{t:%Y,%j,%H%M},{a},{b},{c}")
    assert_whole(read(text, time="year+day+clock", time_format="%Y %j %H%M"))
    assert_whole(read(long("x,sensor,value", "{t:%Hu%M %j/%y},{m},{v}"), time_format="%Hu%M %j/%y"))
    frame = pd.DataFrame([(int(f"{t:%y%m%d%H%M}"), *row) for t, *row in ROWS], columns=[*"tabc"])
    assert_whole(read_log(frame, time_format="%y%m%d%H%M"))


def test_a_time_format_covers_each_of_the_logs_side_by_side(read):
    form, pairs = "%Y/%j %Hu%M", zip(ROWS, ROWS[::-1], strict=True)
    rows = "".join(f"{t:{form}},{a},{u:{form}},{b},{c}\n" for (t, a, _, _), (u, _, b, c) in pairs)
    assert_whole(log := read("Time,a,Time,b,c\n" + rows, time_format=form))
    assert log.notes == ()


def test_a_time_format_keeps_the_zone_and_counts_on_past_midnight(read):
    log = read(wide(row="+0530 {t:%j/%Y %Hu%M},{a},{b},{c}"), time_format="%z %j/%Y %Hu%M")
    assert log.moment(log.times[0][0]).isoformat() == "2024-03-13T11:30:00+05:30"
    log = read(wide(row="{t:%Hu%M},{a},{b},{c}"), time_format="%Hu%M")
    assert [log.moment(ns) for ns in log.times[0][[0, -1]]] == [
        datetime(1970, 1, 1, 11, 30),
        datetime(1970, 1, 2, 2),
    ]


@given(st.permutations(["%Y", "%m", "%d", "%H", "%M"]), st.sampled_from(["", "-", "/", "_", "x"]))
@settings(max_examples=25)
def test_a_time_format_reads_back_what_it_writes(read, codes, between):
    time_format = between.join(codes)
    assert_whole(read(wide(row=f"{{t:{time_format}}},{{a}},{{b}},{{c}}"), time_format=time_format))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "finds none among .* as in --time-format '%d"),
        (
            {"time": "at"},
            "line 2: \"at\" holds '073/2024 11u30', which is not .* --time-format '%d",
        ),
        ({"time_format": "%Y"}, "no column among .* fits --time-format %Y; correct its codes"),
        ({"time": "at", "time_format": "%Y"}, "line 2: .* does not fit --time-format %Y; correct"),
        ({"time_format": "YYYY"}, "--time-format YYYY: it has no code such as %Y"),
        ({"time_format": ""}, "--time-format '': it has no code"),
        ({"time_format": "%Y %Q"}, "'Q' is a bad directive"),
        ({"time_format": "%Y %H:%H"}, "it has one code twice"),
        ({"time_format": "%d/%m %H:%M"}, "it has a date with no year"),
    ],
)
def test_times_that_cannot_be_read_name_the_time_format(read, options, message):
    with pytest.raises(InputError, match=message):
        read(wide("at,a,b,c", "{t:%j/%Y %Hu%M},{a},{b},{c}"), **options)


@pytest.mark.parametrize("cell", ["−3.25", "(3.25)", "3.25-", "－３．２５", "'-3.25", "-3.25°C"])
def test_other_ways_to_write_a_number(read, cell):
    assert_whole(read(wide().replace(",-3.25,", f",{cell},")))


def test_a_unit_with_a_prefix_is_scaled(read):
    log = read(wide(rows=[(TIMES[0], "900 W", 1, 1), (TIMES[1], "1.5 kW", 1, 1)]))
    assert log.values[0].tolist() == [900, 1500]


HUMID = long(INFLUX, INFLUX_ROW.replace("{v},temp", "50,hum"))


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        (long("time,mote,temp,hum", "{t},{m},{v},50.5"), "--value temp", {"value": "temp"}),
        (long(INFLUX, INFLUX_ROW) + "\n" + HUMID, "--value temp", {"value": "temp"}),
        (long("time,x,y,v", "{t},{m},d{t:%d},{v}"), "--machine x", {"machine": "x"}),
    ],
    ids=["two values", "two fields", "two labels"],
)
def test_a_doubt_names_the_option_that_settles_it(read, text, message, options):
    with pytest.raises(InputError, match=f"log.csv: .*; give {message}$"):
        read(text)
    assert_whole(read(text, **options))


def test_sensors_of_other_things_are_left_out(read):
    text = wide("time,a,b,c,BattV", "{t},{a},{b},{c},12.6")
    assert_whole(log := read(text))
    assert "measure something else: BattV" in log.notes[0]
    assert read(text, only=["B*", "a"]).machines == ("a", "BattV")
    with pytest.raises(InputError, match="--only 'x' matches none of a, b"):
        read(text, only=["x"])
    with pytest.raises(InputError, match="measure different things"):
        read(wide("time,temp,humidity,pressure"))


@pytest.mark.parametrize(
    ("others", "cells"),
    [
        ("binary_sensor.door,sensor.plug_power", "off,{n}{n}0"),
        ("Average,Min,Max", "{a},{a},{a}"),
        ("a_battery,b_battery,c_battery", "3.1,2.9,0"),
    ],
)
def test_what_else_a_log_often_holds_is_left_out(read, others, cells):
    row = "{t},{a},{b},{c}," + cells
    assert_whole(read(wide(f"time,a,b,c,{others}", row)))


def test_a_battery_is_not_what_a_long_log_measures(read):
    assert_whole(read(long("time,node,temp,vbat,rssi", "{t},{m},{v},3.1,-70.5")))


def test_two_quantities_are_refused_with_a_glob_that_picks_one(read):
    text = wide("time,a,b,c,a RH,b RH,c RH", "{t}" + ",{a},{b},{c}" * 2)
    with pytest.raises(InputError, match=r"measure different things.* --only '\*RH\*'$"):
        read(text)
    assert_whole(read(text, only=["*RH*"]), ["a RH", "b RH", "c RH"])


@given(st.integers(0, 400), st.integers(0, 30), st.binary(max_size=12), st.booleans())
def test_damage_is_read_or_refused(read, at, cut, junk, is_wide):
    data = (wide() if is_wide else long()).encode()
    with suppress(InputError):
        log = read(data[:at] + junk + data[at + cut :])
        for times, values in zip(log.times, log.values, strict=True):
            assert (np.diff(times) >= 0).all()
            assert np.isfinite(values).sum() == len(times) > 0
