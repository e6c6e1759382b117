import json

from banditfleet import load as load_result
from banditfleet import verify
from banditfleet.record.folder import claim
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.hosting import FleetRun
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet_agent.coordinator import RunUntil
from tests.support.brokers import Broker
from tests.support.commands import (
    banditfleet,
    eventful,
    recorded_round,
    room_for,
    small,
    started,
    summary_of,
    wait_until,
    write,
)
from tests.support.records import recorded

NOISES = [
    {"kind": "defective", "rate": 0.2},
    {"kind": "defective", "pmf": [0.9, 0.1, 0.0]},
    {"kind": "corrupted", "attack": "worst-arm", "budget": 600},
    {"kind": "corrupted", "attack": "shift", "after": 900},
    {"kind": "corrupted", "attack": "suppress-best"},
    {"kind": "corrupted", "attack": "mimic", "rate": 0.5},
    {"kind": "corrupted", "attack": "poison", "commands": 100},
    {"kind": "corrupted", "attack": "stealth", "beta": 0.7},
    {"kind": "corrupted", "attack": "demote-leader", "budget": 700},
    {"kind": "stuck-reward", "value": 0.3},
    {"kind": "stuck-command", "arm": 1},
    {"kind": "offset", "by": -0.2, "over": 3_000},
    {"kind": "frozen", "after": 100},
    {"kind": "dead-arm", "arm": 0},
    {"kind": "offset", "by": 0.2, "over": 6_000},
    {"kind": "frozen", "after": 100},
    {"kind": "frozen", "after": 9_000},
    {"kind": "dead-arm", "arm": 1},
]


def unbroken(scenario, resumed_at):
    return inprocess.play(load(scenario)).model_dump() | {"resumed_at": resumed_at}


def kill_past(round, *arguments, cwd):
    """Start a command, and `kill -9` it once it has recorded this round."""
    with started(*arguments, "--out", "out", cwd=cwd):
        wait_until(lambda: recorded_round(cwd / "out") >= round)


def test_a_killed_run_resumes_with_its_own_seed_and_every_noise_model(tmp_path):
    machines = [{"id": f"m{n}", "noise": noise} for n, noise in enumerate(NOISES)]
    scenario = small(rounds=12_000, h=6, machines=machines, exclusion={"rules": "none"})
    scenario["reward_sd"] = 0.1
    del scenario["seed"]
    arguments = "run", write(tmp_path, scenario), "--processes", 2, "--json"
    kill_past(200, *arguments, cwd=tmp_path)
    seed = load(tmp_path / "out/scenario.toml").seed
    summary = summary_of(banditfleet(*arguments, "--out", "out", cwd=tmp_path))
    [resumed_at] = summary["resumed_at"]
    assert 200 <= resumed_at < 12_000
    assert summary == unbroken(scenario | {"seed": seed}, [resumed_at])


def test_an_agent_killed_three_times_goes_on_from_the_last_recorded_round(broker_kind, tmp_path):
    scenario = small(rounds=15_000, start_timeout_s=120)
    ids = load(scenario).machine_ids
    stops = [0]
    with Broker(broker_kind, machines=ids) as broker:
        common = write(tmp_path, scenario), "--broker", broker.url
        with started("machine", *common, *(f"--id={id}" for id in ids), cwd=tmp_path):
            for _ in range(3):
                kill_past(stops[-1] + 1, "agent", *common, cwd=tmp_path)
                stops.append(recorded_round(tmp_path / "out"))
            done = banditfleet("agent", *common, "--out", "out", "--json", cwd=tmp_path)
    assert summary_of(done) == unbroken(scenario, stops[1:])


def test_an_agent_killed_around_second_chances_and_sitting_out_tells_the_same_story(tmp_path):
    # With trials, `dying` would switch arms, and never sit out.
    scenario = eventful(exclusion={"check_every": 4, "allow_drift": True, "trials": False})
    calm = load_result(recorded(tmp_path / "calm", scenario | {"batch": 3}))
    told = [event for event in calm.events if event.kind != "fault"]
    first = {event.kind: event.round for event in reversed(told)}
    stops = sorted([first["second-chance"], first["unreachable"] - 3, first["unreachable"]])
    scenario["faults"] += [
        {"at": at, "do": "kill", "target": "agent", "for_s": 0.1} for at in stops
    ]
    scenario["faults"] += [
        {"at": at, "do": do, "target": id}
        for at, id in [(first["second-chance"], "dazzled"), (first["unreachable"], "dying")]
        for do in ("kill", "restart")
    ]
    arguments = "run", write(tmp_path, scenario), "--out", "out", "--json"
    summary = summary_of(banditfleet(*arguments, cwd=tmp_path))
    assert summary == calm.summary.model_dump() | {"resumed_at": stops}
    events = load_result(tmp_path / "out").events
    assert [e for e in events if e.kind not in ("fault", "premise", "resumed")] == told
    assert {e.text for e in told if e.kind == "back"} == {
        "it has sat out its time, and is tried again"
    }
    assert (verification := verify(tmp_path / "out")), verification


def test_a_resumed_agent_takes_back_a_machine_that_sat_out_before_it_hears_from_it(tmp_path):
    events = load_result(recorded(tmp_path / "unbroken", eventful())).events
    back = next(event for event in events if event.kind == "back")
    folder = recorded(tmp_path / "stopped", eventful(), until=back.round)
    with claim(folder, load(eventful())) as record:
        task = FleetRun(record.plan, record.database)
        assert task.summary("interrupted").machines["dying"].status == "unreachable"
        assert task.missing == set()  # so it is waited for like any other
        task.coordinator.run_until(RunUntil())
        task.coordinator.step(0.0)
        assert task.summary("interrupted").machines["dying"].status == "active"


def test_a_machine_that_the_schedule_had_killed_stays_dead_in_the_resumed_run(tmp_path):
    faults = [
        {"at": 100, "do": "kill", "target": "good-1"},
        {"at": 9_000, "do": "restart", "target": "good-1"},
    ]
    scenario = small(rounds=10_000, deadline_s=3, faults=faults)
    arguments = "run", write(tmp_path, scenario), "--json"
    kill_past(300, *arguments, cwd=tmp_path)
    summary = summary_of(banditfleet(*arguments, "--out", "out", cwd=tmp_path))
    assert summary["missed"] > 0
    assert summary == unbroken(scenario, summary["resumed_at"])


def test_a_full_disk_is_a_clear_error_and_the_run_resumes_once_there_is_room(tmp_path):
    scenario = small(rounds=10_000)
    arguments = "run", write(tmp_path, scenario), "--out", "out", "--json"
    done = banditfleet(*arguments, cwd=tmp_path, **room_for(60_000))
    stopped = json.loads(done.stdout)
    assert (done.returncode, stopped["outcome"]) == (1, "failed")
    assert "disk may be full" in done.stderr
    assert 0 < stopped["rounds"] == recorded_round(tmp_path / "out")
    summary = summary_of(banditfleet(*arguments, cwd=tmp_path))
    assert summary == unbroken(scenario, [stopped["rounds"]])
