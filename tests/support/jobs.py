"""Jobs for children. They are in a module of their own, since a child must be able to import it."""

import asyncio
import os


async def calculate(parent):
    """Answers each (function, *arguments) with its value, and returns at an empty tuple."""
    calls = asyncio.Queue()
    parent.on_command = calls.put_nowait
    while call := await calls.get():
        parent.channel.send(call[0](*call[1:]))
    return "done"


async def confirm_faults(parent):
    parent.on_command = parent.channel.send
    await asyncio.Event().wait()


async def report_faults(parent):
    """Like `confirm_faults`, and it also sends its process id with each fault's verb."""

    def confirm(fault):
        parent.channel.send((os.getpid(), fault.do))
        parent.channel.send(fault)

    parent.on_command = confirm
    await asyncio.Event().wait()


async def first_heard(parent):
    """Returns the messages that came before a task of its own could take a step."""

    async def look():
        return list(heard)

    heard = []
    parent.on_command = heard.append
    return await asyncio.create_task(look())
