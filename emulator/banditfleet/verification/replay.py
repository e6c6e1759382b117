"""The invariant on what the machines reported."""

from collections.abc import Iterator

from banditfleet.verification.history import Books, History
from banditfleet_agent.conductor import hello
from banditfleet_core.messages import MessageError, Request
from banditfleet_machines.emulated import EmulatedBandit
from banditfleet_machines.noise import Noise

_RUN = "verified"


def pulls_replay(history: History) -> Iterator[str]:
    """An emulated machine's pulls are those that its seed, its noise and its record produce.

    So a pull that was lost, repeated or altered shows, however consistent the totals. Devices
    cannot be replayed, and users' classes are not, since checking a record must run no code.
    """
    ids, books = history.plan.machine_ids, Books(history)
    bandits = _replayable(history)
    memos: dict[int, str | None] = {}
    injected = {(e.machine, e.round + 1): e.detail for e in history.events if e.kind == "injected"}
    for batch in books.follow(history.batches()):
        for machine, rounds, commands, rewards, pulled in batch.shares:
            if machine not in bandits or commands is None or rewards is None:
                continue
            if pulled is None:  # a device stands in for it
                del bandits[machine]
                continue
            request = Request(
                run=_RUN,
                session=0,
                number=rounds[0],
                rounds=rounds,
                counts=books.evidence.counts[machine].tolist(),
                sums=books.evidence.sums[machine].tolist(),
                memo=memos.get(machine),
            )
            try:
                if (noise := injected.get((ids[machine], rounds[0]))) is not None:
                    bandits[machine].inject(Noise.model_validate(noise))
            except (ValueError, MessageError):
                yield f"Round {rounds[0]:,}: {ids[machine]} cannot have taken the recorded noise."
            due = bandits[machine].play(request)
            memos[machine] = due.memo
            if due[:3] != (commands, rewards, pulled):
                del bandits[machine]  # every later pull would differ too
                ours = zip(due.commands, due.rewards, due.pulled or (), strict=True)
                theirs = zip(commands, rewards, pulled, strict=True)
                yield next(
                    f"Round {round:,}: {ids[machine]} is recorded with (command, reward, arm) = "
                    f"{recorded}, and the scenario's machine gives {replayed}."
                    for round, replayed, recorded in zip(rounds, ours, theirs, strict=True)
                    if replayed != recorded
                )


def _replayable(history: History) -> dict[int, EmulatedBandit]:
    bandits = {}
    for machine, plan in enumerate(history.plan.machines.values()):
        settings = plan.bandit
        if not settings or settings.custom_policy or any(n.is_custom for _, n in settings.noises):
            continue
        bandits[machine] = EmulatedBandit(settings)
        bandits[machine].join(hello(history.plan.agent, _RUN, plan.id))
    return bandits
