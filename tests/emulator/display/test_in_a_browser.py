"""What a reader sees. Every page is also checked for fit, at a phone's width and a desk's."""

import shutil
from pathlib import Path

import pytest

import banditfleet
from banditfleet.record.folder import claim
from banditfleet.scenario.loading import load
from banditfleet.tasks.covert.hosting import SqliteCovertJournal
from tests.support import browser as browsers
from tests.support import covert
from tests.support.commands import small
from tests.support.records import AWKWARD_NAMES, recorded

pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(not browsers.is_installed(), reason="needs chromium and chromedriver"),
    pytest.mark.xdist_group("browser"),
]

WORST_ARM = {"kind": "corrupted", "attack": "worst-arm"}
LABELS = "svg text, .scale span"
BOX = "e.checkVisibility() && e.getBoundingClientRect().toJSON()"
LINES = "(r => (r.selectNodeContents(e), r.getClientRects().length || 1))(document.createRange())"
CLIPPED = "e.scrollWidth > e.clientWidth"


@pytest.fixture(scope="module")
def browser():
    with browsers.chromium() as browser:
        yield browser


@pytest.fixture
def show(browser):
    def show(folder):
        path = banditfleet.write_report(folder)
        assert path.stat().st_size < 5_000_000
        for width in 360, 1_000:
            browser.open(path, width)
            assert browser.evaluate("document.documentElement.scrollWidth") == width
            assert browser.evaluate("performance.getEntriesByType('resource').length") == 0
            assert browser.each("script, img, a, iframe") == []
            assert browser.complaints() == []
            assert not any(browser.each(".name, tr > :first-child", CLIPPED))
            assert set(browser.each(".events b", LINES)) <= {1}
            check_labels([box for box in browser.each(LABELS, BOX) if box], width)
        return browser

    return show


def check_labels(boxes, width):
    """Each is on the page, large enough to read, and clear of the others."""
    assert boxes
    for place, box in enumerate(boxes):
        assert 0 <= box["left"] < box["right"] <= width
        assert box["height"] >= 12
        for other in boxes[:place]:
            across = min(box["right"], other["right"]) - max(box["left"], other["left"])
            down = min(box["bottom"], other["bottom"]) - max(box["top"], other["top"])
            assert across <= 0 or down <= 2, (box, other)


def test_a_fleet_with_faults(tmp_path, show):
    faults = [{"at": 1_000, "do": "set-noise", "target": "good-3", "noise": WORST_ARM}]
    recorded(
        tmp_path,
        small(faults=faults, h=2),
        silent=lambda id, round: id == "good-1" and 500 < round < 800,
    )
    page, summary = show(tmp_path), banditfleet.load(tmp_path).summary
    assert page.each("h1") == ["The agent excluded good-3 and evil."]
    assert page.each("h2") == [
        *("Regret over time", "Timeline", "The evidence", "Machines and commands"),
        *("The network", "Events", "Reproduce it"),
    ]
    assert set(page.each("#course .flag")) == {
        "evil excluded",
        "good-3 excluded",
        "set-noise good-3",
    }
    assert page.each(".timeline .lane", "[...e.querySelectorAll('i')].map(i => i.className)") == [
        ["active", "unreachable", "active"],
        ["active"],
        *[["active", "excluded"]] * 2,
    ]
    [lane, *_], [bar, _] = page.each(".timeline .lane", BOX), page.each(".timeline .excluded", BOX)
    share = (bar["left"] - lane["left"]) / lane["width"]
    assert share == pytest.approx(summary.machines["good-3"].excluded_at / 2_000, abs=0.002)
    assert page.each(".verdict h3 bdi") == ["evil", "good-3"]
    assert len(page.each(".verdict .chart")) == 4
    assert set(page.each(".verdict:last-of-type .flag")) == {"estimated start", "true start"}
    assert page.each("#chances, .timeline b") == []
    assert page.each("#command") == ["banditfleet run scenario.toml"]
    page.open(tmp_path / "report.html", 390)
    assert not any(page.each(".scroll", CLIPPED))


def test_a_dead_arm_shows_as_failed_reads_and_second_chances(tmp_path, show):
    machines = [{"id": "good", "count": 3}, {"id": "deaf", "noise": {"kind": "dead-arm", "arm": 0}}]
    page = show(recorded(tmp_path, small(machines=machines)))
    result = banditfleet.load(tmp_path)
    failed = f"{result.summary.machines['deaf'].failed:,}"
    assert page.each(".machines tr > :nth-child(7)") == ["failed reads", "", "", "", failed]
    assert f"failed reads{failed}" in page.each(".tiles div")
    chances = [event for event in result.events if event.kind == "second-chance"]
    assert len(page.each(".timeline b")) == len(page.each("#chances li")) == len(chances) > 0


@pytest.mark.parametrize(
    ("stored", "recorded_figures"),
    [
        ("format_1/finished", ["in 101 pulls 0.296 to 0.746", "at least 0.752", "at most 2.014"]),
        ("format_2/drifting", ["in 22 pulls 0.00 to 0.48", "at least 0.52"]),
    ],
)
def test_a_stored_run_shows_its_evidence_as_recorded(tmp_path, show, stored, recorded_figures):
    page = show(shutil.copytree(Path(__file__).parents[1] / "record" / stored, tmp_path / "run"))
    shown = " ".join(page.each(".gauge p"))
    for figures in recorded_figures:
        assert figures in shown
    assert len(page.each(".gauge u")) == 1  # the mean


def test_names_stay_text(tmp_path, show):
    names = [*AWKWARD_NAMES, "W" * 100]
    rows = [f'"{name.replace(chr(34), chr(34) * 2)}"' for name in names]
    lines = [
        f"{machine},{arm},{0.05 if m in (0, 5) else 0.95 - 0.5 * a}"
        for m, machine in enumerate(rows)
        for a, arm in enumerate(rows[:2])
    ]
    (tmp_path / "links.csv").write_text("\n".join(["machine,arm,reward", *lines]), encoding="utf-8")
    scenario = {"rounds": 600, "h": 4, "seed": 1, "trace": str(tmp_path / "links.csv")}
    page = show(recorded(tmp_path / "<b>run", scenario))
    assert set(page.each(".timeline .name")) == set(names)
    assert set(page.each(".verdict h3 bdi")) == {names[0], names[5]}
    assert set(page.each(".heat th[title]")) == set(names[:2])
    assert page.evaluate("document.title") == "<b>run · banditfleet"


def test_a_thousand_machines_that_are_all_excluded(tmp_path, show):
    scenario = small(rounds=20, h=1_000, arms=[n / 20 for n in range(16)])
    scenario |= {"machines": [{"id": "sensor", "count": 1_000}], "exclusion": {"rules": "paper"}}
    page = show(recorded(tmp_path, scenario))
    assert page.evaluate("document.querySelectorAll('.verdict .gauge').length") == 1_000
    assert page.evaluate("document.querySelectorAll('.timeline .lane').length") == 1_000
    assert page.evaluate("document.documentElement.scrollHeight") < 10_000
    assert "Algorithm 2 as printed excludes honest machines too" in page.each(".lead")[0]


def test_a_sweep_has_a_curve_and_a_band_for_each_policy(tmp_path, show):
    vary = {"policy.name": ["ct-ucb", "kl-ucb"], "rounds": [100, 300, 1_000]}
    banditfleet.simulate(small(), runs=5, vary=vary, out=tmp_path)
    page = show(tmp_path)
    first = "#curves > div:first-of-type"
    assert page.each("h1")[0].startswith("Mean regret ranges from ")
    assert page.each(f"{first} .key") == ["policy.name = ct-ucb", "policy.name = kl-ucb"]
    assert page.each(f"{first} .scale span") == ["100", "300", "1k"]
    assert page.each(f"{first} polygon", "e.points.length") == [6, 6]
    regret = "#along figure:first-child"
    assert page.each(f"{regret} .key")[2] == "policy = ct-ucb, rounds = 1000"
    assert len(set(page.each(f"{regret} polygon", "getComputedStyle(e).stroke"))) == 6
    ends = page.each(f"{regret} path", "Math.round(e.getPointAtLength(e.getTotalLength()).x)")
    assert ends == [10, 30, 100] * 2


@pytest.mark.parametrize(
    ("vary", "picture"),
    [({"machines.evil.noise.attack": ["shift", "worst-arm"]}, ".gauge"), ({}, "#spread .area")],
)
def test_a_sweep_with_no_number_to_follow(tmp_path, show, vary, picture):
    banditfleet.simulate(small(rounds=300), runs=8, vary=vary, out=tmp_path)
    assert show(tmp_path).each(picture)


def test_a_covert_run_ends_where_the_evidence_meets_its_threshold(tmp_path, show):
    strategy, pulls = covert.play(**covert.INSTANCES["A"])
    with claim(tmp_path, load(covert.scenario("A", delta=0.01))) as record:
        for pull in pulls:
            SqliteCovertJournal(record.database).write_pull(pull)
        record.database.commit()
    page = show(tmp_path)
    assert page.each("h1")[0].startswith(f"The agent named arm {strategy.best_arm} the best")
    end = "e.getPointAtLength(e.getTotalLength()).y"  # which grows downwards
    evidence, threshold = page.each("#evidence path", end)
    spent, budget = page.each("#budget path", end)
    assert evidence < threshold
    assert spent > budget
