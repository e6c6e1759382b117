"""Baselines on aiomqtt alone. As a program: one client that echoes each request to its report."""

import asyncio
import json
import os
import random
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import aiomqtt

# As long as a lockstep request.
PAYLOAD = json.dumps(
    {"run": "0" * 16, "counts": [10_000] * 5, "sums": [10_000.0] * 5, "x": "0" * 50}
)


def client(port: int, username: str, password: str) -> aiomqtt.Client:
    return aiomqtt.Client(
        "127.0.0.1",
        port,
        username=username,
        password=password,
        socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
        timeout=600,
    )


@contextmanager
def spawned(port: int, passwords: dict[str, str]) -> Iterator[None]:
    """A fresh interpreter for each machine. The block begins when all are online."""
    echoes = [
        subprocess.Popen(
            [sys.executable, __file__, str(port), id],
            env=os.environ | {"ECHO_PASSWORD": password},
            stdout=subprocess.PIPE,
        )
        for id, password in passwords.items()
    ]
    try:
        for echo in echoes:
            assert echo.stdout.readline() == b"online\n"
        yield
    finally:
        for echo in echoes:
            echo.kill()
            echo.communicate()


async def play(port: int, password: str, ids: list[str], h: int, rounds: int) -> None:
    """Each round sends to h of the machines at once, and waits for their echoes."""
    async with client(port, "agent", password) as agent:
        await agent.subscribe("banditfleet/echo/+/report", qos=1)
        for _ in range(rounds):
            topics = [f"banditfleet/echo/{id}/request" for id in random.sample(ids, h)]
            await asyncio.gather(*(agent.publish(topic, PAYLOAD, qos=1) for topic in topics))
            for _ in topics:
                await anext(agent.messages)


async def _echo(port: int, id: str) -> None:
    async with client(port, f"machine.{id}", os.environ["ECHO_PASSWORD"]) as machine:
        await machine.subscribe(f"banditfleet/echo/{id}/request", qos=1)
        print("online", flush=True)
        async for message in machine.messages:
            await machine.publish(f"banditfleet/echo/{id}/report", message.payload, qos=1)


if __name__ == "__main__":
    asyncio.run(_echo(int(sys.argv[1]), sys.argv[2]))
