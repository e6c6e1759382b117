from banditfleet_agent.roster import Roster


def checks_sat_out(roster, machine):
    roster.lose(machine)
    roster.pass_check()
    waited = 0
    while not roster.may_return(machine):
        roster.pass_check()
        waited += 1
    roster.change(absent=(), returned=(machine,))
    return waited


def test_a_silent_machine_stays_in_the_pool_until_the_next_check():
    roster = Roster(3)
    roster.lose(1)
    assert (roster.pool, roster.status(1)) == ([0, 1, 2], "unreachable")
    assert not roster.may_return(1)
    roster.pass_check()
    assert roster.pool == [0, 2]


def test_each_return_to_silence_doubles_the_wait_up_to_a_limit():
    roster = Roster(3)
    waits = [checks_sat_out(roster, 1) for _ in range(12)]
    assert waits == [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 1023, 1023]


def test_a_long_clean_spell_is_forgiven():
    roster = Roster(3)
    for _ in range(3):
        checks_sat_out(roster, 1)
    for _ in range(24):
        roster.pass_check()
    assert checks_sat_out(roster, 1) == 0


def test_an_excluded_machine_never_returns():
    roster = Roster(3)
    roster.lose(1)
    roster.excluded.add(1)
    roster.pass_check()
    assert (roster.may_return(1), roster.status(1)) == (False, "excluded")
