"""A fault-injection test. It needs `banditfleet[pytest]`: pytest examples/test_faults.py"""

import pytest


@pytest.mark.asyncio
async def test_a_traitor_is_excluded_and_a_power_cut_is_forgiven(start_fleet):
    fleet = await start_fleet(
        rounds=5_000, h=3, arms=[0.9, 0.5, 0.1], machines=5, deadline_s=3, seed=1
    )
    await fleet.advance(to=1_000)
    await fleet.kill("node-1")
    await fleet.inject("node-2", kind="corrupted", attack="worst-arm")
    await fleet.wait_for_exclusion("node-2", within=1_000)
    await fleet.restart("node-1")
    result = await fleet.finish()
    assert result.summary.excluded == ["node-2"]
    assert result.summary.machines["node-1"].status == "active"
