"""Each check fails on a device that is broken in just that way, and no other check does."""

import asyncio
import json
import math
import re
import time
from collections import Counter
from contextlib import ExitStack

import pytest

from banditfleet.conformance import check_device
from banditfleet_agent.settings import Timing
from banditfleet_core.errors import RunError
from banditfleet_core.protocol.messages import Announcement, Hello
from banditfleet_core.protocol.topics import agent_topic
from tests.support.brokers import Broker
from tests.support.clients import client
from tests.support.commands import banditfleet, recorded_round, started, wait_until, write
from tests.support.devices import on_a_thread, paho, scenario

pytestmark = pytest.mark.xdist_group("check-device")


class Sound(paho["Machine"]):
    """Its sensor always reads the same, so comparing rewards cannot expose a second pull."""

    fails = None

    def __init__(self):
        super().__init__(self.sense, 7)
        self.readings = 0
        self.runs = set()

    def sense(self, arm):
        self.readings += 1
        self.runs.add(self.run)
        return 0.5


class OneAtATime(Sound):
    def presence(self, **fields):
        return super().presence(max_batch=1, **fields)

    def play(self, request):
        if len(request["rounds"]) > 1:
            raise ValueError("too many rounds")
        return super().play(request)


class Absent(Sound):
    fails = "appears", "no answer to the hello"

    def receive(self, payload):
        return None

    def presence(self):
        return None


class Refusing(Sound):
    fails = "appears", "I have ?[31mfive arms"

    def hello(self, hello):
        return self.presence(error="I have \x1b[31mfive arms")


class Restless(Sound):
    fails = "session", "different sessions"

    def hello(self, hello):
        self.run = None
        return super().hello(hello)


class Mute(Sound):
    fails = "answers", "no answer to the request"

    def request(self, request):
        return None


class DeadArm(Sound):
    fails = "reads", "arm 2"

    def sense(self, arm):
        return None if arm == 2 else 0.5


class WrongRange(Sound):
    fails = "reads", "every reading was outside its range"

    def play(self, request):
        return super().play(request) | {"clamped": len(request["rounds"])}


class Greedy(Sound):
    fails = "policy", "an arm worth exploring"

    def index(self, total, count):
        return total / count if count else math.inf


class OwnConstant(Sound):
    fails = "policy", "not worth exploring"

    def index(self, total, count):
        self.exploration = 72
        return super().index(total, count)


class NeverLearns(Sound):
    fails = "policy", "nothing on record"

    def play(self, request):
        pulls = len(request["rounds"])
        reply = super().play(request | {"rounds": [1]})
        return reply | {key: reply[key] * pulls for key in ("commands", "rewards")}


class NoCache(Sound):
    fails = "repeats", "pulls again"

    def request(self, request):
        if self.last_reply and request["number"] == self.last_reply["number"]:
            self.last_reply = None
        return super().request(request)


class AnswersOnce(Sound):
    fails = "repeats", "repeated straight after its reply, it gave no answer"

    def request(self, request):
        last = self.last_reply
        reply = super().request(request)
        return None if reply is last else reply


class NoOrder(Sound):
    fails = "repeats", "older"

    def request(self, request):
        if self.last_reply and request["number"] < self.last_reply["number"]:
            self.last_reply = None
        return super().request(request)


class AnyRun(Sound):
    fails = "old-runs", "another run"

    def request(self, request):
        return super().request(request | {"run": self.run})


class AnySession(Sound):
    fails = "old-runs", "another session"

    def request(self, request):
        return super().request(request | {"session": self.session})


class Brittle(Sound):
    fails = "garbage", "after garbage, it gave no answer"
    crashed = False

    def receive(self, payload):
        self.crashed |= not payload.startswith(b"{")
        return None if self.crashed else super().receive(payload)


class AnyVersion(Sound):
    fails = "garbage", "version 1"

    def receive(self, payload):
        return super().receive(payload.replace(b'"v":2', b'"v":1'))


class NotANumber(Sound):
    fails = "schema", "rewards.0"

    def sense(self, arm):
        return math.nan


class Short(Sound):
    fails = "schema", "one command and one reward for each"

    def play(self, request):
        return super().play(request | {"rounds": request["rounds"][:1]})


class CountsFromOne(Sound):
    fails = "schema", "no arm 3"

    def play(self, request):
        reply = super().play(request)
        return reply | {"commands": [arm + 1 for arm in reply["commands"]]}


class Slow(Sound):
    fails = "speed", "would miss its deadline"

    def sense(self, arm):
        self.readings += 1
        time.sleep(0.2 if self.readings < 20 else 0)  # those that are timed come first
        return 0.5


class LastOfEquals(Sound):
    fails = "policy", "nothing on record, it commanded arm 2 and not 1"

    def play(self, request):
        reply = super().play(request | {key: request[key][::-1] for key in ("counts", "sums")})
        return reply | {"commands": [2 - arm for arm in reply["commands"]]}


class OneBuffer(Sound):
    fails = "repeats", "repeated after a hello"

    def hello(self, hello):
        presence = super().hello(hello)
        if self.last_reply:
            self.last_reply = presence | {"number": self.last_reply["number"]}
        return presence


class IgnoresStrays(Sound):
    fails = "old-runs", "for another run, it gave no answer"

    def request(self, request):
        return super().request(request) if request["run"] == self.run else None


class KeepsItsReply(Sound):
    fails = "new-runs", "numbers start afresh"

    def hello(self, hello):
        last, presence = self.last_reply, super().hello(hello)
        self.last_reply = last
        return presence


class FirstPolicy(Sound):
    fails = "new-runs", "another exploration"

    def index(self, total, count):
        self.exploration = 9
        return super().index(total, count)


class AnyPolicy(Sound):
    fails = "policies", "joined a run with kl-ucb"

    def hello(self, hello):
        return super().hello(hello | {"policy": hello["policy"] | {"name": "ct-ucb"}})


class AnyEnd(Sound):
    fails = "endings", "another run's end"

    def end(self, end):
        return self.presence(online=False)


class AnswersRefusals(Sound):
    fails = "endings", "answers a refusal"

    def refusal(self, refusal):
        return self.presence()


class WholeSums(Sound):
    fails = "fractions", "a sum with a fraction"

    def play(self, request):
        return super().play(request | {"sums": [*map(int, request["sums"])]})


class NoExponents(Sound):
    fails = "fractions", "a sum with an exponent"

    def receive(self, payload):
        return super().receive(re.sub(rb"(?<=\d)e-\d(?=[],])", b"", payload))


class ShortRun(Sound):
    fails = "fields", "the longest run"

    def hello(self, hello):
        return super().hello(hello | {"run": hello["run"][:31]})


class KnownFieldsOnly(Sound):
    fails = "fields", "unknown fields"

    def hello(self, hello):
        return super().hello(hello) if hello.keys() <= Hello.model_fields.keys() else None


class RunByPrefix(Sound):
    fails = "lengths", 'in the run "10"'

    def hello(self, hello):
        is_same = self.run and hello["run"].startswith(self.run)
        return super().hello(hello | {"run": self.run} if is_same else hello)


class Leaky(Sound):
    fails = "many-requests", "of a series"

    def play(self, request):
        self.in_this_run = getattr(self, "in_this_run", Counter()) + Counter([self.run])
        if self.in_this_run[self.run] > 40:
            raise ValueError("out of memory")
        return super().play(request)


class ShortCounts(Sound):
    fails = "numbers", "a count of 65,537"

    def play(self, request):
        if max(request["counts"]) == 2**16 + 1:  # other checks have large counts by the way
            request = request | {"counts": [count % 2**16 for count in request["counts"]]}
        return super().play(request)


class ShortNumbers(Sound):
    fails = "numbers", "the number 65,536"

    def request(self, request):
        return super().request(request | {"number": request["number"] % 2**16})


class CutsTheBatch(Sound):
    fails = "batch", "for a batch of 64, though 16 worked, it sent 32 commands"

    def play(self, request):
        if request["number"] > 10**8:
            time.sleep(0.17 * min(len(request["rounds"]), 16))  # so 64 would take over 10 s
        return super().play(request | {"rounds": request["rounds"][:32]})


class SmallBuffer(Sound):
    fails = "batch", "for a batch of 256"

    def receive(self, payload):
        return super().receive(payload[:2048])


KINDS = [Sound, *Sound.__subclasses__()]


@pytest.fixture(scope="module")
def broker():
    with Broker() as broker:
        yield broker


@pytest.fixture(scope="module")
def checkups(broker):
    """All at once, since several wait out a deadline."""

    async def check(kind):
        timing = Timing(read_s=0 if kind is Slow else 1)
        return await check_device(broker.endpoint("agent"), "default", kind.__name__, 3, timing)

    async def check_all():
        return await asyncio.gather(*map(check, KINDS))

    with ExitStack() as stack:
        for kind in KINDS:
            stack.enter_context(on_a_thread(kind(), broker, kind.__name__))
        return dict(zip(KINDS, asyncio.run(check_all()), strict=True))


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_a_device_fails_the_check_of_its_flaw_alone(checkups, kind):
    checkup = checkups[kind]
    failed = [check for check in checkup.checks if check.status == "failed"]
    assert checkup.passed == (kind.fails is None)
    assert [check.name for check in failed] == list((kind.fails or ())[:1]), failed
    for check in failed:
        assert kind.fails[1] in check.finding
        assert check.fix
        assert check.protocol


def test_every_check_is_shown_to_fail(checkups):
    names = {check.name for check in checkups[Sound].checks}
    assert names == {kind.fails[0] for kind in KINDS if kind.fails}


def test_the_command_prints_a_line_for_each_check(broker, tmp_path):
    with on_a_thread(Sound(), broker, "a/b #1", fleet="shed"):
        options = "--broker", broker.url, "--fleet", "shed", "--arms", 9
        done = banditfleet("check-device", "a/b #1", *options, cwd=tmp_path)
    assert done.returncode == 0
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["passed"] * 19


def test_the_command_fails_with_json_for_an_absent_device(broker, tmp_path):
    done = banditfleet("check-device", "nobody", "--broker", broker.url, "--json", cwd=tmp_path)
    checkup = json.loads(done.stdout)
    assert (done.returncode, checkup["passed"]) == (1, False)
    assert "banditfleet/default/nobody/request" in checkup["checks"][0]["fix"]


def test_it_leaves_a_run_in_progress_alone(broker, tmp_path):
    device = Sound()
    path = write(tmp_path, scenario(["busy"], rounds=10**6, round_s=0.05, fleet="field"))
    with (
        on_a_thread(device, broker, "busy", fleet="field"),
        started("agent", path, "--broker", broker.url, "--out", "run", cwd=tmp_path),
    ):
        wait_until(lambda: recorded_round(tmp_path / "run"))
        with pytest.raises(RunError, match='An agent is running the fleet "field"'):
            asyncio.run(check_device(broker.endpoint("agent"), "field", "busy", 2, Timing()))
    assert (len(device.runs), device.session) == (1, 8)


async def test_it_gives_way_to_an_agent_that_starts_meanwhile(broker):
    device = Mute()
    with on_a_thread(device, broker, "late", fleet="yard"):
        checking = asyncio.create_task(
            check_device(broker.endpoint("agent"), "yard", "late", 2, Timing(deadline_s=100))
        )
        await asyncio.to_thread(wait_until, lambda: device.run)
        async with client(broker, "agent") as agent:
            await agent.publish(agent_topic("yard"), Announcement(run="r", session=1).encode(), 1)
        with pytest.raises(RunError, match="An agent is running"):
            await checking
