"""Faults by hand."""

import asyncio
import json

import pytest

from banditfleet import InputError, RunError
from banditfleet.runtime import operating
from banditfleet_core.protocol.topics import OPERATOR_USER, machine_topic
from banditfleet_machines.noise import Noise
from tests.support.commands import banditfleet, small
from tests.support.fleets import (
    finish_as_if_nothing_happened,
    happenings,
    meddler,
    overhear,
    run_id,
)


async def test_the_command_turns_a_machine_and_the_record_says_when(start_fleet, broker_kind):
    expect = {"excluded": ["node-1"], "caught_within": {"node-1": 500}}
    fleet = await start_fleet(small(), h=3, machines=4, expect=expect, broker=broker_kind)
    await fleet.advance(to=1_000)
    noise, url = '{kind="defective", rate=0.9}', fleet.endpoint(OPERATOR_USER).url
    command = "inject", "node-1", "--noise", noise, "--broker", url
    done = await asyncio.to_thread(banditfleet, *command, cwd=fleet.folder)
    assert (done.returncode, "confirmed" in done.stdout) == (0, True), done.stderr
    result = await fleet.finish()
    [event] = [event for event in result.events if event.kind == "injected"]
    assert (event.machine, event.text) == ("node-1", "its noise is now defective, rate = 0.9")
    assert 1_000 <= event.round < 1_010  # the round before its next pull


async def test_an_injection_outlives_a_restart_before_or_after_its_first_pull(start_fleet):
    fleet = await start_fleet(small(), machines=4, exclusion={"rules": "none"})
    for id in "node-1", "node-2":
        await fleet.inject(id, kind="stuck-command", arm=2)
    await fleet.kill("node-1")
    await fleet.restart("node-1")
    await fleet.advance(to=100)
    await fleet.kill("node-2")
    await fleet.restart("node-2")
    await fleet.kill("agent", for_s=0)
    summary = (await fleet.finish()).summary
    for id in "node-1", "node-2":
        assert summary.machines[id].commands == [0, 0, summary.machines[id].pulls]
        assert [kind for _, kind in happenings(fleet, id)].count("injected") == 1


async def test_what_cannot_be_injected_is_refused_and_changes_nothing(
    start_fleet, tmp_path, monkeypatch
):
    (tmp_path / "planted.py").write_text("open('ran', 'w')")
    monkeypatch.chdir(tmp_path)
    fleet = await start_fleet(small())
    operator = fleet.endpoint(OPERATOR_USER)
    planted = {"kind": "corrupted", "attack": "planted:Attack"}

    with pytest.raises(InputError, match="Only built-in"):
        await operating.inject(operator, fleet.name, "good-1", Noise(**planted))
    with pytest.raises(RunError, match="refused the noise: there is no arm 9"):
        await operating.inject(operator, fleet.name, "good-1", Noise(kind="stuck-command", arm=9))
    confirmations = machine_topic(fleet.name, "good-1", "injected")
    async with meddler(fleet, OPERATOR_USER, confirmations) as client:
        message = {
            "v": 1,
            "type": "injection",
            "token": "t",
            "run": run_id(fleet),
            "noise": planted,
        }
        await client.publish(machine_topic(fleet.name, "good-1", "inject"), json.dumps(message))
        assert b"only built-in" in await overhear(client, b"confirmation")
    with pytest.raises(RunError, match=r'"good-9" .* did not confirm'):
        await operating.inject(operator, fleet.name, "good-9", Noise())

    await finish_as_if_nothing_happened(fleet)
    assert not (tmp_path / "ran").exists()
