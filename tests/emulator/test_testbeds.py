"""Traces from real radio testbeds, over MQTT."""

import banditfleet
from banditfleet.scenario.loading import load


def means(plan):
    return {id: machine.bandit.rewards.means[0] for id, machine in plan.machines.items()}


def test_tutornet_loses_its_poor_links_and_keeps_its_good_ones(traces, tmp_path):
    plan = load({"trace": str(traces / "tutornet.csv"), "h": 8, "rounds": 50_000, "seed": 1})
    excluded = set(banditfleet.run(plan, out=tmp_path).summary.excluded)
    good = {id for id, channels in means(plan).items() if channels.max() >= 0.95}
    assert {"n03", "n04", "n11", "n12", "n14", "n15"} <= excluded
    assert len(good) >= 5
    assert not good & excluded


def test_on_grenoble_only_an_attacked_mote_is_excluded(traces, tmp_path):
    scenario = {"trace": str(traces / "grenoble.csv"), "h": 24, "rounds": 5_000, "seed": 1}
    assert banditfleet.run(scenario, out=tmp_path / "clean", processes=2).summary.excluded == []

    channels = means(load(scenario))
    mote = min(channels, key=lambda id: channels[id].min())
    assert channels[mote].min() < 0.05
    scenario["machines"] = [{"id": mote, "noise": {"kind": "corrupted", "attack": "worst-arm"}}]
    assert banditfleet.run(scenario, out=tmp_path / "hit", processes=2).summary.excluded == [mote]
