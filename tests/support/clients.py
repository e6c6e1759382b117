"""Plain MQTT clients that owe nothing to banditfleet's own link."""

import asyncio
import socket
import struct
from contextlib import suppress

import aiomqtt

from banditfleet_core.mqtt.credentials import password


def client(broker, username, **options):
    options.setdefault("password", username and password(broker.secret, username))
    options.setdefault("timeout", 60)
    options.setdefault("socket_options", [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)])
    return aiomqtt.Client("127.0.0.1", broker.port, username=username, **options)


async def next_payload(listener):
    async with asyncio.timeout(60):
        return (await anext(listener.messages)).payload


def packet(first_byte, body=b"", *, length=None):
    """An MQTT packet, which may claim another `length` than it has."""
    header, length = [first_byte], len(body) if length is None else length
    while length >= 128:
        length, digit = divmod(length, 128)
        header.append(digit | 128)
    return bytes([*header, length]) + body


def text(value):
    return struct.pack("!H", len(value.encode())) + value.encode()


def log_in(
    broker, username, *, given=None, keepalive_s=0, will=None, will_qos=1, will_retain=False
):
    """A bare socket that has logged in. It sends nothing more by itself, not even a ping."""
    flags = 0b1100_0010 | (will_retain << 5 | will_qos << 3 | 0b100 if will else 0)
    fields = ["", *(will or ()), username, given or password(broker.secret, username)]
    body = text("MQTT") + struct.pack("!BBH", 4, flags, keepalive_s) + b"".join(map(text, fields))
    wire = socket.create_connection(("127.0.0.1", broker.port), timeout=60)
    wire.sendall(packet(0x10, body))
    if wire.recv(4) != packet(0x20, b"\0\0"):
        wire.close()
        raise PermissionError(f"{username} was refused")
    return wire


def wait_for_hang_up(wire):
    with wire, suppress(ConnectionResetError):
        while wire.recv(1 << 20):
            pass


def leave(wire):
    """Send nothing more, and wait until the broker has noticed."""
    with suppress(OSError):  # it may have hung up first
        wire.shutdown(socket.SHUT_WR)
    wait_for_hang_up(wire)
