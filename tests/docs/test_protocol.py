"""docs/reference/protocol.md is true of every machine that we ship."""

import ast
import json
import os
import re
import subprocess
import sys

import jsonschema
import pytest

from banditfleet.runtime.flaws import Line
from banditfleet_core.protocol.messages import Decoder
from banditfleet_machines.device.sensor import SensorBandit
from banditfleet_machines.machine import Machine
from tests.support.devices import EXAMPLES, micropython, paho
from tests.support.protocol_schemas import FOLDER, MESSAGES, published, schema_of

PAGE = (FOLDER.parent / "reference/protocol.md").read_text(encoding="utf-8")
LINES = re.findall(r"^(boot$|[<>] (?=\{))(.*)", PAGE, re.MULTILINE)
decode = Decoder.of(*MESSAGES.values())


def lives():
    """For each boot: the session, the readings, the payloads in, and the messages out."""
    transcript = "\n".join(mark + text for mark, text in LINES)
    for life in transcript.split("boot\n")[1:]:
        said = [json.loads(text) for text in re.findall(r"^< (.*)", life, re.MULTILINE)]
        replies = {message["number"]: message for message in said if message["type"] == "reply"}
        readings = [reward for reply in replies.values() for reward in reply["rewards"]]
        said = [message for message in said if "sleep_s" not in message]  # nothing prompts that
        yield said[0]["session"], readings, re.findall(r"^> (.*)", life, re.MULTILINE), said


def ours(session, readings, payloads):
    machine = Machine(SensorBandit("x", lambda *_: readings.pop(0), (0, 1)), session)
    said = [machine.presence(), *(machine.receive(decode(text.encode())) for text in payloads)]
    return [message.encode() for message in said if message]


def on_paho(session, readings, payloads):
    machine = paho["Machine"](lambda arm: readings.pop(0), session)
    said = [machine.presence(), *map(machine.receive, payloads)]
    return [json.dumps(message).encode() for message in said if message]


def on_micropython(session, readings, payloads):
    command, environment = micropython(f"""
from banditfleet_device import Machine
readings = {readings}
machine = Machine(lambda arm: readings.pop(0), (0, 1), 32, {session})
for answer in [machine.presence()] + [machine.receive(payload) for payload in {payloads}]:
    print(answer)
""")
    output = subprocess.check_output(command, env=os.environ | environment)
    return [line for line in output.splitlines() if line.startswith(b"{")]


@pytest.mark.parametrize(
    "play", [ours, on_paho, pytest.param(on_micropython, marks=pytest.mark.device)]
)
def test_the_example_exchange_is_what_a_machine_does(play):
    assert len(list(lives())) == 3
    for session, readings, payloads, expected in lives():
        said = play(session, readings, payloads)
        for payload in said:
            jsonschema.validate(json.loads(payload), published(decode(payload).type))
        assert [decode(payload).model_dump(exclude={"max_batch", "error"}) for payload in said] == [
            decode(json.dumps(message).encode()).model_dump(exclude={"max_batch", "error"})
            for message in expected
        ]


def test_the_example_exchange_keeps_to_the_schemas():
    messages = [json.loads(text) for _, text in LINES if text]
    assert {m["type"] for m in messages} == {"hello", "request", "end", "presence", "reply"}
    for message in messages:
        jsonschema.validate(message, published(message["type"]))


@pytest.mark.parametrize("flaw", [{"v": 2}, {"rewards": [1.5]}, {"session": 2**30}, {"run": "A"}])
def test_a_schema_refuses_a_flawed_reply(flaw):
    reply = json.loads(next(text for _, text in LINES if '"reply"' in text))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(reply | flaw, published("reply"))


@pytest.mark.parametrize("kind", MESSAGES)
def test_the_published_schemas_are_current(kind):
    assert published(kind) == schema_of(kind), "run: python -m tests.support.protocol_schemas"
    assert f"[{kind}](../schemas/{kind}.json)" in PAGE


@pytest.mark.parametrize("kind", ["hello", "request", "end", "refusal", "presence", "reply"])
def test_the_page_lists_each_field_of_a_message(kind):
    table = PAGE.split(f"### [{kind}]")[1].split("\n#")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert {"v", "type", *listed} == set(MESSAGES[kind].model_fields)


@pytest.mark.parametrize("line", Line)
def test_a_failure_quotes_the_page_truly(line):
    heading, words = line.value
    plain = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", PAGE.replace("[0, 1]", "<0, 1>")).replace("`", "")
    [section] = [text for text in re.split(r"\n#+ ", plain) if re.match(f"{heading}[,\n]", text)]
    prose = " ".join(section.replace(" | ", ": ").replace("<0, 1>", "[0, 1]").split())
    assert words in prose


def test_the_paho_machine_imports_nothing_of_ours():
    nodes = list(ast.walk(ast.parse((EXAMPLES / "paho_machine.py").read_text(encoding="utf-8"))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    assert {module.split(".")[0] for module in modules} - sys.stdlib_module_names == {"paho"}
