import pytest

from banditfleet_agent.dispatcher import Dispatcher
from banditfleet_core.protocol.messages import (
    Answer,
    Hello,
    MessageError,
    Policy,
    Presence,
    Question,
    Reply,
)

HELLO = Hello(run="a", arms=2, rounds=9, policy=Policy(name="ct-ucb", exploration=1.0), seed="1")


def accept(answer):
    pass


def answer(number=1, session=5, run="a"):
    return Answer(run=run, session=session, number=number)


def ask(dispatcher, number=1, now=0.0, check=accept):
    dispatcher.ask(0, Question(run="a", session=0, number=number), check, 10.0, now)


def sent(dispatcher):
    outbox, dispatcher.outbox = dispatcher.outbox, []
    return [message for _, message in outbox]


@pytest.fixture
def dispatcher():
    dispatcher = Dispatcher("a", {"porch": HELLO})
    dispatcher.tick(0.0)
    assert sent(dispatcher) == [HELLO]
    dispatcher.receive(0, Presence(run="a", session=5), 0.0)
    return dispatcher


def test_twenty_sends_fit_in_a_deadline_and_then_the_machine_is_absent(dispatcher):
    ask(dispatcher)
    while dispatcher.busy:
        dispatcher.tick(now := dispatcher.wake_at)
    assert now == pytest.approx(10)
    assert sent(dispatcher) == [Question(run="a", session=5, number=1)] * 20
    assert not dispatcher.is_present(0)
    assert not dispatcher.answers


@pytest.mark.parametrize(
    ("steps", "expires_at"),
    [("ask excuse", 25), ("excuse ask", 25), ("excuse drop ask", 10)],
)
def test_an_excused_machine_has_longer_unless_a_fault_takes_it_down(dispatcher, steps, expires_at):
    actions = {
        "ask": lambda: ask(dispatcher),
        "excuse": lambda: dispatcher.excuse(0, 25.0),
        "drop": lambda: dispatcher.drop_session(0),
    }
    for step in steps.split():
        actions[step]()
    while dispatcher.busy:
        dispatcher.tick(now := max(dispatcher.wake_at, 0))
    assert now == pytest.approx(expires_at, abs=0.01)


def test_clamped_readings_count_once_for_each_accepted_reply(dispatcher, caplog):
    for number in 1, 2:
        ask(dispatcher, number)
        reply = Reply(run="a", session=5, number=number, commands=[0], rewards=[1.0], clamped=1)
        dispatcher.receive(0, reply, 0.0)
        dispatcher.receive(0, reply, 0.0)
    assert dispatcher.contacts[0].health.clamped == 2
    assert caplog.messages == ["porch has readings outside its reward_range, and clamps them."]


def test_resends_follow_the_measured_round_trip(dispatcher):
    ask(dispatcher)
    dispatcher.receive(0, answer(), 0.03)
    ask(dispatcher, 2, now=1.0)
    sent(dispatcher)
    dispatcher.tick(1.08)
    assert not sent(dispatcher)
    dispatcher.tick(1.1)
    assert [question.number for question in sent(dispatcher)] == [2]


def test_a_large_fleet_behind_a_slow_broker_is_not_drowned_in_copies():
    """Every 0.6 s the broker carries 500 exchanges, in the order that they were sent."""
    dispatcher = Dispatcher("a", dict.fromkeys(map(str, range(1_000)), HELLO))
    for machine in range(1_000):
        dispatcher.receive(machine, Presence(run="a", session=5), 0.0)
    now = 0.0
    for number in 1, 2, 3:
        for machine in range(1_000):
            dispatcher.ask(machine, Question(run="a", session=0, number=number), accept, 10.0, now)
        while dispatcher.busy:
            dispatcher.tick(now := now + 0.6)
            for machine, question in dispatcher.outbox[:500]:
                dispatcher.receive(machine, answer(question.number), now)
            del dispatcher.outbox[:500]
        assert len(dispatcher.answers) == 1_000
    assert not any(contact.health.resends for contact in dispatcher.contacts)


def test_a_second_copy_of_an_answer_is_a_repeat_and_not_a_fault(dispatcher):
    ask(dispatcher)
    dispatcher.receive(0, answer(), 0.1)
    dispatcher.receive(0, answer(), 0.1)
    health = dispatcher.contacts[0].health
    assert (health.repeats, health.dropped) == (1, 0)


@pytest.mark.parametrize("wrong", [answer(number=2), answer(run="b")])
def test_an_answer_to_nothing_is_dropped_and_the_wait_goes_on(dispatcher, wrong):
    ask(dispatcher)
    dispatcher.receive(0, wrong, 0.1)
    assert dispatcher.busy
    assert dispatcher.drops.counts == {"porch": 1}


def test_an_answer_that_fails_its_check_is_dropped(dispatcher, caplog):
    def refuse(answer):
        raise MessageError("too short")

    ask(dispatcher, check=refuse)
    dispatcher.receive(0, answer(), 0.1)
    assert dispatcher.busy
    assert "porch (1 so far): too short" in caplog.text


def test_a_rebooted_machine_is_greeted_and_asked_again_in_its_new_session(dispatcher):
    ask(dispatcher)
    sent(dispatcher)
    dispatcher.receive(0, Presence(session=40), 0.1)
    assert sent(dispatcher) == [HELLO]
    dispatcher.receive(0, Presence(run="a", session=41), 0.2)
    dispatcher.tick(0.5)
    assert sent(dispatcher) == [Question(run="a", session=41, number=1)]


def test_a_will_changes_nothing(dispatcher):
    dispatcher.receive(0, Presence(run="a", session=5, online=False), 0.1)
    assert dispatcher.is_present(0)


def test_a_twin_is_named_and_does_not_displace_the_machine_that_answers(dispatcher, caplog):
    for number in 1, 2, 3:
        ask(dispatcher, number)
        dispatcher.receive(0, Presence(run="a", session=77), 0.0)
        dispatcher.receive(0, answer(number), 0.0)
    assert {question.session for question in sent(dispatcher)} == {5}
    assert "Two machines answer to the id porch" in caplog.text


def test_two_sessions_that_both_answer_hellos_are_named_until_one_is_gone(dispatcher):
    for beat in range(3):
        assert not dispatcher.duplicated
        for session in 77, 5:
            dispatcher.receive(0, Presence(run="a", session=session), 10.0 * beat)
    dispatcher.tick(70.0)
    assert dispatcher.duplicated == {0}
    dispatcher.tick(90.0)
    assert not dispatcher.duplicated


@pytest.mark.parametrize(("second_reward", "duplicated"), [(0.5, set()), (0.0, {0})])
def test_a_second_reply_shows_a_second_machine_only_if_it_differs(
    dispatcher, second_reward, duplicated
):
    for number in 1, 2, 3:
        ask(dispatcher, number)
        for reward in 0.5, second_reward:
            reply = Reply(run="a", session=5, number=number, commands=[0], rewards=[reward])
            dispatcher.receive(0, reply, 0.0)
    assert dispatcher.duplicated == duplicated


def test_reboots_far_apart_are_no_second_machine(dispatcher):
    for day in range(9):
        for session in 77, 5:  # the second is a late copy from before the reboot
            dispatcher.receive(0, Presence(run="a", session=session), 86_400.0 * day)
    assert not dispatcher.duplicated


def test_a_large_fleet_is_looked_at_less_often_and_still_gets_each_heartbeat_in_time():
    dispatcher = Dispatcher("a", {str(machine): HELLO for machine in range(2_000)})
    for machine in range(2_000):
        now = machine / 1_000
        dispatcher.receive(machine, Presence(run="a", session=5), now)
        dispatcher.ask(machine, Question(run="a", session=5, number=1), accept, 10.0, now)
        dispatcher.receive(machine, answer(), now)
    greeted_at, ticks = {}, 0
    sent(dispatcher)
    while len(greeted_at) < 2_000:
        dispatcher.tick(now := dispatcher.wake_at)
        greeted_at |= {machine: now for machine, _ in dispatcher.outbox}
        sent(dispatcher)
        ticks += 1
    assert ticks < 20
    assert all(9.5 < at - machine / 1_000 < 10.0001 for machine, at in greeted_at.items())
