from types import SimpleNamespace

from banditfleet_machines import service


def test_a_slow_broker_gets_one_try_and_no_blame_until_it_has_caught_up(monkeypatch):
    monkeypatch.setattr(service, "RETRY_S", 0)
    posted = []
    link = SimpleNamespace(
        caught_up=True,
        connections=1,
        subscribe=lambda topic: setattr(link, "caught_up", False),
        unsubscribe=lambda topic: None,
        post=lambda topic, payload: posted.append(payload),
    )
    listener = service.Echo(link, "topic")
    assert not any(listener.is_denied(b"?") for _ in range(100))
    assert posted == [b"?"]
    verdicts = []
    while not listener.settled:
        link.caught_up = True
        verdicts.append(listener.is_denied(b"?"))
    assert verdicts == [False] * 7 + [True]
