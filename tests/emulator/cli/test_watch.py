"""`watch` as a real process, on a user's own Mosquitto."""

import json
import os
import signal
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from paho.mqtt.client import CallbackAPIVersion, Client

from banditfleet.sensors.watching.intake import MAX_SENSORS
from banditfleet.sensors.watching.logbook import Logbook
from tests.support import terminal
from tests.support.brokers import by_the_manual, free_port, mosquitto
from tests.support.commands import banditfleet, room_for, started, wait_until
from tests.support.sensor_logs import sound

pytestmark = pytest.mark.mosquitto


@pytest.fixture
def home(tmp_path):
    """A broker, a client of it that hears all, and `watch` on it."""
    port, heard = free_port(), []
    settings = f"listener {port} 127.0.0.1\nallow_anonymous true\nmax_queued_messages 0"
    client = Client(CallbackAPIVersion.VERSION2)
    client.reconnect_delay_set(0.05, 0.1)
    client.on_connect = lambda *_: client.subscribe("#")
    client.on_subscribe = lambda *_: heard.append(("subscribed", b""))
    client.on_message = lambda _, __, message: heard.append((message.topic, message.payload))

    def restart_broker():
        broker.close()
        heard.clear()
        broker.enter_context(mosquitto(tmp_path, settings))
        wait_until(lambda: ("subscribed", b"") in heard)

    @contextmanager
    def watch(*arguments, **options):
        with (tmp_path / "out").open("a") as out, (tmp_path / "errors").open("w") as errors:
            streams = {"stdout": out, "stderr": errors} | options
            command = "watch", f"mqtt://127.0.0.1:{port}", *arguments, "--out=log.csv"
            with started(*command, cwd=tmp_path, **streams) as process:
                wait_until(lambda: "Connected" in said("errors"))
                yield process
        assert "Traceback" not in said("errors")

    def said(name):
        return (tmp_path / name).read_text(encoding="utf-8")

    def readings():
        return pd.read_csv(tmp_path / "log.csv").dropna(subset="value")

    with ExitStack() as broker:
        client.connect_async("127.0.0.1", port)
        client.loop_start()
        restart_broker()
        yield SimpleNamespace(**locals(), publish=client.publish)
        client.loop_stop()


def earlier_log(path, faulty):
    """Two days up to a moment ago, of which `faulty` has read 8 too high in the last hours."""
    table = sound(5, 300).set_index("time").rename(columns={"s1": faulty})
    table.iloc[250:, 1] += 8
    table.index += (
        pd.Timestamp.now("UTC").tz_localize(None) - table.index[-1] - pd.Timedelta("10min")
    )
    with Logbook(path) as logbook:
        for time, row in table.iterrows():
            logbook.add_readings(time.value // 10**6, [(n, float(v)) for n, v in row.items()])
    return table.iloc[-1]


def test_mixed_makes_are_logged_and_nothing_retained_is_or_is_published(home):
    home.publish("zigbee2mqtt/old", '{"temperature": 9}', qos=1, retain=True).wait_for_publish()
    home.publish("old/status", "9", qos=1, retain=True).wait_for_publish()
    messages = {
        "zigbee2mqtt/=porch": '{"battery": 97, "temperature": 21.5}',
        "zigbee2mqtt/lamp": '{"state": "ON"}',
        "zigbee2mqtt/freezer": '{"temperature": -18}',
        "tele/pool/SENSOR": '{"AM2301": {"Temperature": 21.7}, "TempUnit": "C"}',
        "pool/status": "21.9",
    }
    filters = "zigbee2mqtt/+", "tele/+/SENSOR", "+/status"
    environment = os.environ | {"TZ": "Asia/Kolkata"}
    with home.watch(
        *filters, "--value=temperature", "--only=pool", "--only==*", env=environment
    ) as process:
        for topic, payload in messages.items():
            home.publish(topic, payload)
        wait_until(lambda: len(home.readings()) == 3)
        process.terminate()
        assert process.wait() == 0
    table = home.readings()
    assert dict(zip(table.sensor, table.value, strict=True)) == {
        "'=porch": 21.5,
        "pool": 21.7,
        "pool/status": 21.9,
    }
    assert table.time.str.endswith("+05:30").all()
    assert {topic for topic, _ in home.heard} - {*messages} == {
        "subscribed",
        "zigbee2mqtt/old",
        "old/status",
    }
    assert home.said("out") == ""


def test_an_alert_goes_everywhere_once_through_a_kill_and_an_outage(home, tmp_path):
    def status():
        return next((json.loads(p) for topic, p in reversed(home.heard) if topic == "s/all"), {})

    def read_once():
        before = len(home.readings())
        for sensor, value in last.items():
            home.publish(f"s/{sensor}", value)
        wait_until(lambda: len(home.readings()) == before + 5)

    class Service(BaseHTTPRequestHandler):
        def do_POST(self):
            notes.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if len(notes) > 1 else 503)  # it is down at first
            self.end_headers()

    notes, last = [], earlier_log(tmp_path / "log.csv", name := 'a "b"')
    with HTTPServer(("127.0.0.1", 0), Service) as server, ExitStack() as stack:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        options = (
            "s/+",
            "--json",
            "--publish=s/all",
            f"--notify=json://127.0.0.1:{server.server_port}",
        )
        with home.watch(*options):
            read_once()
            wait_until(lambda: len(notes) == 2 and status().get("alerts"))
        wait_until(lambda: status() == {"watch": "gone"})
        with home.watch(*options) as process:
            home.restart_broker()
            wait_until(lambda: status().get("watch") == "waiting")  # its verdicts may be old
            read_once()
            wait_until(lambda: status().get("watch") == "watching")
            assert status()["sensors"][name]["alert"] == "faulty"
            assert status()["sensors"]["s0"] == {"status": "ok", "alert": None, "text": ""}
            process.send_signal(signal.SIGINT)
            assert process.wait() == 0
        wait_until(lambda: status()["watch"] == "stopped")
    [alert] = map(json.loads, home.said("out").splitlines())
    assert ([*alert], alert["sensor"], alert["status"]) == (
        ["time", "sensor", "status", "text"],
        name,
        "faulty",
    )
    assert alert["text"].startswith(f"{name} has read 7.98 above")
    assert [note["message"] for note in notes] == [alert["text"]] * 2


def test_a_terminal_shows_the_table_under_the_alerts(home, tmp_path):
    last = earlier_log(tmp_path / "log.csv", "[red]porch")
    with (
        terminal.terminal(100, 24) as screen,
        home.watch("s/+", stdout=screen.end, env=terminal.environment()),
    ):
        wait_until(lambda: screen.showing("uptime", "[red]porch is faulty. The other 4 are ok."))
        home.publish("s/s0", last["s0"])
        text = wait_until(lambda: screen.showing("[red]porch has read 7.98", "The other 4 are ok."))
    assert text.count("uptime") == 1
    assert text.index("has read") < text.index("uptime")


def test_a_wrong_key_and_a_wrong_glob_are_explained_with_what_does_come(home):
    with home.watch("zigbee2mqtt/+", "bare/+", "--value=temp", "--only=sehd"):
        home.publish("bare/shed", "21.5")
        home.publish("zigbee2mqtt/porch", '{"humidity": 40, "temperature": 21.5}')
        wait_until(lambda: "Their keys are humidity, temperature" in home.said("errors"), 60)
        wait_until(lambda: "--only sehd matches no sensor. Left out: shed" in home.said("errors"))
    assert "--value temperature" in home.said("errors")


def test_a_full_disk_ends_it_with_one_error(home):
    with home.watch("s/+", **room_for(2_000)) as process:
        for number in range(100):
            home.publish("s/porch", number)
        assert process.wait() == 1
    assert home.said("errors").splitlines()[-1].startswith("Error: Cannot write log.csv")


def test_it_goes_on_when_its_output_cannot_be_written(home, tmp_path):
    last = earlier_log(tmp_path / "log.csv", "porch")
    with Path("/dev/full").open("w") as full, home.watch("s/+", stdout=full) as process:
        for sensor, value in last.items():
            home.publish(f"s/{sensor}", value)
        wait_until(lambda: "Cannot write to standard output" in home.said("errors"))
        home.publish("s/later", 20)
        wait_until(lambda: "later" in {*home.readings().sensor})
        process.terminate()
        assert process.wait() == 0


def test_sensors_past_the_limit_are_ignored_with_one_notice(home):
    with home.watch("s/+"):
        for number in [*range(MAX_SENSORS + 2), 0]:
            home.publish(f"s/{number}", "1")
        wait_until(lambda: len(home.readings()) == MAX_SENSORS + 1)
    assert home.said("errors").count("over 5,000 sensors") == 1


def test_it_logs_in_over_tls_and_a_wrong_password_ends_it(tmp_path):
    by_the_manual(tmp_path)
    subprocess.run(
        ["mosquitto_passwd", "-c", "-b", tmp_path / "passwords", "me", "right"], check=True
    )
    port = free_port()
    files = "certfile broker.crt\nkeyfile broker.key\npassword_file passwords"
    settings = f"listener {port} 127.0.0.1\n{files}"
    login = os.environ | {"BANDITFLEET_USERNAME": "me", "BANDITFLEET_CA_FILE": "ca.crt"}
    command = "watch", f"mqtts://localhost:{port}", "s/+"
    with mosquitto(tmp_path, settings):
        refused = banditfleet(*command, cwd=tmp_path, env=login | {"BANDITFLEET_PASSWORD": "wrong"})
        with started(
            *command, cwd=tmp_path, env=login | {"BANDITFLEET_PASSWORD": "right"}
        ) as process:
            assert any("Connected" in line for line in process.stderr)
    assert (refused.returncode, "refused the password for me" in refused.stderr) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a/#/b"], "whole level"),
        (["a/+", "--publish=b/+"], "name one topic"),
        (["a/+", "--tolerance=much"], "--tolerance must be"),
        (["a/+", "--notify=nothing://secret"], "Apprise cannot use"),
        (["a/+", "--out=no/such/folder.csv"], "Cannot write no/such/folder.csv"),
    ],
)
def test_bad_input_is_refused_before_it_connects(arguments, message, tmp_path):
    done = banditfleet("watch", f"mqtt://127.0.0.1:{free_port()}", *arguments, cwd=tmp_path)
    assert (done.returncode, message in done.stderr, "secret" in done.stderr) == (2, True, False)
    assert not [*tmp_path.iterdir()]
