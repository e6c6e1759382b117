from banditfleet_agent.service import BrokerClock


def test_it_stands_still_until_the_broker_is_proven():
    assert BrokerClock(trust_s=2).read(100) == 0


def test_an_outage_costs_only_the_trust_however_long_it_lasts():
    clock = BrokerClock(trust_s=2)
    clock.prove(100)
    assert clock.read(101) == 1
    assert clock.read(500) == 2
    assert not clock.is_running(500)
    clock.prove(600)
    assert clock.read(601) == 3
