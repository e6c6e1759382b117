"""Mosquitto's files for a fleet, and a Mosquitto process that runs on them."""

import asyncio
import hashlib
import os
import secrets
import shutil
import tempfile
from base64 import b64encode
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from banditfleet_broker.access import (
    MAX_BACKLOG_BYTES,
    MAX_PACKET_BYTES,
    Access,
    access,
    usernames,
)
from banditfleet_broker.listeners import BrokerSettings
from banditfleet_core.errors import RunError
from banditfleet_core.mqtt.credentials import password

START_TIMEOUT_S = 30
_START_S_PER_PAIR = 30e-9  # of machines, since it searches its access list for each that it adds

SETTINGS = f"""\
# Without this, every exchange waits for a delayed TCP acknowledgement.
set_tcp_nodelay true
# A whole fleet's replies come at once. By default all but about 1,000 would be dropped.
max_queued_messages 100000
max_queued_bytes {MAX_BACKLOG_BYTES}
max_inflight_messages 1000
max_packet_size {MAX_PACKET_BYTES}
"""

# By default, glibc gives the memory of each large packet back to the kernel. Getting it again
# takes three quarters of the time that Mosquitto spends on a flood of them, while the fleet waits.
_KEEP_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2 * MAX_PACKET_BYTES),
    "MALLOC_TRIM_THRESHOLD_": str(8 * MAX_PACKET_BYTES),
}

_LOGGING = ("log_dest stderr", "log_timestamp false", "connection_messages false")

# The shell becomes Mosquitto, and leaves a subshell that kills it once our end of its standard
# input closes. That happens however this process ends, `kill -9` included.
_KILL_WITH_PARENT = 'exec 3<&0; { read -r _ <&3; kill -9 $$; } >/dev/null 2>&1 & exec "$@" 3<&-'


def write_files(
    folder: Path, secret: str, machines: tuple[str, ...], grants: Mapping[str, Access] = {}
) -> Path:
    """Write a password file, an ACL file, and a settings file that names both and is returned."""
    passwords, acl, config = (folder / f"banditfleet.{end}" for end in ("passwords", "acl", "conf"))
    users = usernames(machines, grants)
    _write_private(passwords, _password_file(secret, users))
    _write_private(acl, _acl_file(users, grants))
    config.write_text(
        f"allow_anonymous false\npassword_file {passwords}\nacl_file {acl}\n{SETTINGS}"
    )
    return config


def write_config(folder: Path, settings: BrokerSettings, extra: Sequence[str] = ()) -> Path:
    """Write all the files of a Mosquitto that serves only this fleet. Return its configuration.

    That file's name does not end in .conf, so an `include_dir` of this folder skips it.
    """
    included = write_files(folder, settings.secret, settings.machines, settings.grants)
    lines = [included.read_text(), *extra]
    if os.geteuid() == 0:  # it would switch to a user who cannot read these files
        lines.append("user root")
    lines.append(f"listener {settings.port} {settings.host}")
    if tls := settings.tls:
        # Copies, since AppArmor may let Mosquitto read this folder alone.
        cert, key = folder / "banditfleet.crt", folder / "banditfleet.key"
        _write_private(cert, tls.cert_file.read_text())
        _write_private(key, tls.key_file.read_text())
        lines += [f"listener {tls.port} {tls.host}", f"certfile {cert}", f"keyfile {key}"]
    config = folder / "mosquitto.cfg"
    config.write_text("\n".join(lines) + "\n")
    return config


async def serve(
    settings: BrokerSettings, address: str, port: int, ready: Callable[[], None]
) -> None:
    program = find_program()
    # Mosquitto reads its files once. They are deleted as soon as it runs, so a kill leaves none.
    with tempfile.TemporaryDirectory(prefix="banditfleet-") as folder:
        config = write_config(Path(folder), replace(settings, host=address, port=port), _LOGGING)
        process = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _KILL_WITH_PARENT, "sh", program, "-c", config),
            env=os.environ | _KEEP_MEMORY,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
        )
        assert process.stdin
        assert process.stderr
        last_lines: deque[str] = deque(maxlen=3)
        timeout_s = START_TIMEOUT_S + _START_S_PER_PAIR * len(settings.machines) ** 2
        try:
            async with asyncio.timeout(timeout_s) as starting:
                async for line in process.stderr:
                    last_lines.append(line.decode(errors="replace").strip())
                    if starting.when() and last_lines[-1].endswith(" running"):
                        starting.reschedule(None)
                        shutil.rmtree(folder)
                        ready()
        except TimeoutError:
            raise RunError(f"Mosquitto did not start within {timeout_s:.0f} s") from None
        finally:
            process.stdin.close()
            await process.wait()
    output = " | ".join(last_lines).rstrip(".")
    advice = _apparmor_advice(output, Path(folder))
    raise RunError(f"Mosquitto stopped. Its last output: {output}{advice}")


def find_program() -> str:
    # Debian and Homebrew put it in an sbin, which is not on an ordinary user's PATH.
    folders = [*os.get_exec_path(), "/usr/sbin", "/usr/local/sbin", "/opt/homebrew/sbin"]
    if program := shutil.which("mosquitto", path=os.pathsep.join(folders)):
        return program
    raise RunError(
        "Mosquitto is not installed; install it (`apt install mosquitto`, "
        "`brew install mosquitto`) or use the embedded broker"
    )


def _apparmor_advice(output: str, folder: Path) -> str:
    """Mosquitto runs as the owner of its files, so file permissions cannot be what stops it."""
    if "Unable to open" not in output:
        return ""
    return (
        ". AppArmor may be confining it to /etc/mosquitto, as on Ubuntu 26.04. Add the line "
        f"`owner {folder.parent}/banditfleet-*/* r,` to /etc/apparmor.d/local/mosquitto and run "
        "`sudo apparmor_parser -r /etc/apparmor.d/mosquitto`, or use the embedded broker."
    )


def _write_private(path: Path, text: str) -> None:
    path.unlink(missing_ok=True)  # by now it may belong to Mosquitto's user
    path.touch(mode=0o600)
    path.write_text(text, encoding="utf-8")


def _password_file(secret: str, users: tuple[str, ...]) -> str:
    return "".join(f"{user}:{_hashed(password(secret, user))}\n" for user in users)


def _acl_file(users: tuple[str, ...], grants: Mapping[str, Access]) -> str:
    lines = []
    for user in users:
        rights = access(user, grants)
        lines.append(f"user {user}")
        lines += [f"topic read {topic}" for topic in rights.reads]
        lines += [f"topic write {topic}" for topic in rights.writes]
        lines.append("")
    return "\n".join(lines)


def _hashed(plain: str) -> str:
    """As `mosquitto_passwd` writes it. Few iterations are enough for a password of 128 bits."""
    salt, iterations = secrets.token_bytes(12), 101
    digest = hashlib.pbkdf2_hmac("sha512", plain.encode(), salt, iterations)
    return f"$7${iterations}${b64encode(salt).decode()}${b64encode(digest).decode()}"
