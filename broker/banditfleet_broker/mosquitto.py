"""Mosquitto's files for a fleet, and a Mosquitto process that runs on them."""

import asyncio
import hashlib
import os
import secrets
import shutil
import tempfile
from base64 import b64encode
from collections import deque
from collections.abc import Callable
from pathlib import Path

from banditfleet_broker.access import access, usernames
from banditfleet_broker.credentials import password
from banditfleet_broker.settings import MAX_BACKLOG_BYTES, MAX_PACKET_BYTES, BrokerSettings
from banditfleet_core.errors import RunError

START_TIMEOUT_S = 30

_TUNING = f"""\
# Without this, every exchange waits for a delayed TCP acknowledgement.
set_tcp_nodelay true
# A whole fleet's replies come at once. By default all but about 1,000 would be dropped.
max_queued_messages 100000
max_queued_bytes {MAX_BACKLOG_BYTES}
max_inflight_messages 1000
max_packet_size {MAX_PACKET_BYTES}
"""

# The shell becomes Mosquitto, and leaves a subshell that kills it once our end of its standard
# input closes. That happens however this process ends, `kill -9` included.
_TETHER = 'exec 3<&0; { read -r _ <&3; kill -9 $$; } >/dev/null 2>&1 & exec "$@" 3<&-'


def write_files(folder: Path, secret: str, machines: tuple[str, ...]) -> Path:
    """Write a password file, an ACL file and settings that name both. Return the last."""
    passwords, acl, config = (folder / f"banditfleet.{end}" for end in ("passwords", "acl", "conf"))
    passwords.unlink(missing_ok=True)  # by now it may belong to Mosquitto's user
    passwords.touch(mode=0o600)
    passwords.write_text(_password_file(secret, machines))
    acl.write_text(_acl_file(machines))
    config.write_text(
        f"allow_anonymous false\npassword_file {passwords}\nacl_file {acl}\n{_TUNING}"
    )
    return config


async def serve(
    settings: BrokerSettings, address: str, port: int, ready: Callable[[], None]
) -> None:
    program = find_program()
    # Mosquitto reads its files once, so they go as soon as it runs and a kill leaves none behind.
    with tempfile.TemporaryDirectory(prefix="banditfleet-") as folder:
        config = _write_config(Path(folder), settings, address, port)
        process = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _TETHER, "sh", program, "-c", config),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
        )
        assert process.stdin
        assert process.stderr
        last_words: deque[str] = deque(maxlen=3)
        try:
            async with asyncio.timeout(START_TIMEOUT_S) as starting:
                async for line in process.stderr:
                    last_words.append(line.decode(errors="replace").strip())
                    if starting.when() and last_words[-1].endswith(" running"):
                        starting.reschedule(None)
                        shutil.rmtree(folder)
                        ready()
        except TimeoutError:
            raise RunError(f"Mosquitto did not start within {START_TIMEOUT_S} s") from None
        finally:
            process.stdin.close()
            await process.wait()
    raise RunError(f"Mosquitto stopped. Its last words: {' | '.join(last_words)}")


def find_program() -> str:
    # Debian and Homebrew put it in an sbin, which is not on an ordinary user's PATH.
    folders = [*os.get_exec_path(), "/usr/sbin", "/usr/local/sbin", "/opt/homebrew/sbin"]
    if program := shutil.which("mosquitto", path=os.pathsep.join(folders)):
        return program
    raise RunError(
        "Mosquitto is not installed; install it (`apt install mosquitto`, "
        "`brew install mosquitto`) or use the embedded broker"
    )


def _write_config(folder: Path, settings: BrokerSettings, address: str, port: int) -> Path:
    config = write_files(folder, settings.secret, settings.machines)
    lines = ["log_dest stderr", "log_timestamp false", "connection_messages false"]
    if os.geteuid() == 0:  # it would switch to a user who cannot read these files
        lines.append("user root")
    lines.append(f"listener {port} {address}")
    if tls := settings.tls:
        lines += [f"listener {tls.port}", f"certfile {tls.cert_file}", f"keyfile {tls.key_file}"]
    with config.open("a") as file:
        print(*lines, sep="\n", file=file)
    return config


def _password_file(secret: str, machines: tuple[str, ...]) -> str:
    return "".join(f"{user}:{_hashed(password(secret, user))}\n" for user in usernames(machines))


def _acl_file(machines: tuple[str, ...]) -> str:
    lines = []
    for user in usernames(machines):
        rights = access(user)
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
