"""The page, and names from a log wherever they are shown."""

import numpy as np
import pandas as pd
import pytest

from banditfleet import judge
from tests.support.browser import chromium
from tests.support.sensor_logs import sound

MARKUP = '<img src=x onerror="alert(1)">{{ 1 + 1 }}'


@pytest.mark.browser
def test_it_marks_the_episodes_fits_a_phone_and_keeps_names_as_text(tmp_path):
    log = sound()
    log.loc[500:999, "s1"] += 6
    log.loc[1_500:, "s2"] = np.nan
    page = judge(log.rename(columns={"s1": MARKUP})).write_page(tmp_path / "page.html")
    with chromium() as browser:
        browser.open(page, width=360)
        assert browser.each(".verdict h3") == ["s2 silent", f"{MARKUP} recovered"]
        bars = browser.each(".timeline .episode", "[e.style.left, e.style.width].map(parseFloat)")
        assert bars == [pytest.approx([25, 25], abs=0.2)]
        assert len(browser.each(".period")) == 1
        assert browser.each(".offsets .title") == ["reading less the median"]
        assert max(map(float, browser.each(".offsets .tick"))) in (6, 8)
        first_row = browser.each(".sensors tbody tr:first-child td")
        assert first_row[:2] + first_row[-2:] == ["s2", "silent", "75%", "3.5 d from 12 Mar 10:00"]
        assert browser.each("img, script") == browser.complaints() == []
        assert browser.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_name_cannot_command_the_terminal():
    name, log = "a\x1b[2J\x9b\nb[bold]", sound(steps=100)
    as_sensor = log.rename(columns={"s0": name})
    for table in as_sensor, log.melt("time", var_name="sensor", value_name=name):
        said = str(judge(table))
        assert "b[bold]" in said
        assert said.replace("\n", "").isprintable()


@pytest.mark.parametrize("step", ["100ms", "1s", "1h", "1D", "30D"])
@pytest.mark.parametrize("zone", [None, "Europe/Zurich"])
def test_any_span_of_time_gets_an_axis(step, zone, tmp_path):
    log = sound(3, 200)
    log["time"] = pd.date_range("2026-10-24 20:00", periods=200, freq=step, tz=zone)
    page = judge(log).write_page(tmp_path / "page.html").read_text(encoding="utf-8")
    scale = page.partition('<div class="scale">')[2].partition("</div>")[0]
    assert 2 <= scale.count("<span") <= 7


def test_a_large_log_makes_a_small_page(tmp_path):
    log = sound(300, 3_000)
    log.iloc[1_000:, 1:61] += 6
    assert judge(log).write_page(tmp_path / "page.html").stat().st_size < 2e6
