"""Real Dask clusters: one on loopback, and one on three hosts that are network namespaces."""

import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from distributed import Client

from tests.support.brokers import free_port
from tests.support.commands import is_alive, wait_until

ROOT = Path(__file__).parents[2]
ADDRESSES = {"head": "192.0.2.1", "node1": "192.0.2.11", "node2": "192.0.2.12"}
NODES = "node1", "node2"


class Cluster(ExitStack):
    """On loopback. It has no worker until `add_workers`."""

    def __init__(self, folder):
        super().__init__()
        self.folder, port = folder, free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        self.scheduler = self.start("scheduler", "--port", str(port))
        self.client = self.enter_context(Client(self.address, timeout=120, set_as_default=False))

    def start(self, *arguments):
        local = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        command = sys.executable, "-m", "dask", *arguments, *local
        process = self.enter_context(subprocess.Popen(command, cwd=self.folder))
        self.callback(process.kill)
        return process

    def add_workers(self, count):
        """The new workers' processes, by address."""
        options = "--no-nanny", "--nthreads", "1", "--local-directory", "."
        total = len(self.client.nthreads()) + count
        processes = [self.start("worker", self.address, *options) for _ in range(count)]
        self.client.wait_for_workers(total, timeout=120)
        pids = self.client.run(os.getpid)
        return {at: each for at, pid in pids.items() for each in processes if each.pid == pid}


_SSH = """#!/bin/sh
[ "$1" = -n ] && shift
pid=$(cat {folder}/$1.pid); shift
exec nsenter --target=$pid --net --mount sh -c "cd {folder}; $*"
"""
_SCP = """#!/bin/sh
tar c "$2" "$3" | ssh "${{4%:}}" tar x --no-same-owner
"""


class ThreeHosts(ExitStack):
    """`head` and two nodes on a bridge, with the cluster that the manual's commands start.

    Each node has an empty folder in place of `hidden`, so it sees none of the tests' files. The
    commands' `ssh` and `scp` are stand-ins that enter a node's namespaces.
    """

    def __init__(self, folder, hidden):
        super().__init__()
        self._folder, self._hidden = folder, hidden
        self._holders, self._kills = {}, 0
        names = [
            *ADDRESSES.items(),
            ("localhost", "127.0.0.1"),
            (socket.gethostname(), "127.0.0.1"),
        ]
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names))
        for name, script in ("ssh", _SSH), ("scp", _SCP):
            (folder / name).write_text(script.format(folder=folder))
            (folder / name).chmod(0o755)
        path = [str(folder), sysconfig.get_path("scripts"), *os.get_exec_path(), "/sbin"]
        self.environment = os.environ | {
            "PATH": os.pathsep.join(path),
            "DASK_TEMPORARY_DIRECTORY": str(folder),
            "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "600s",  # a cut lasts as long as a test needs
        }

    def start(self):
        self._add_host(
            "head", ["unshare", "--map-root-user"], f"mount -B {self._folder}/hosts /etc/hosts"
        )
        self.on(
            "head", f"ip link add lan up type bridge; ip address add {ADDRESSES['head']}/24 dev lan"
        )
        for node in NODES:
            own_files = f"mount -t tmpfs none {self._hidden}; mkdir -p {self._folder}"
            pid = self._add_host(node, [*self.prefix("head"), "unshare"], own_files)
            self.on(
                "head", f"ip link add {node} up master lan type veth peer name eth0 netns {pid}"
            )
            self.on(node, f"ip link set eth0 up; ip address add {ADDRESSES[node]}/24 dev eth0")
        page = (ROOT / "docs/guides/clusters.md").read_text(encoding="utf-8")
        recipe = re.search(r"```sh\n(openssl .*?)```", page, re.DOTALL)[1]
        self.on("head", f"exec >cluster.log 2>&1\n{recipe}\nenv | grep ^DASK_ >variables")
        lines = (self._folder / "variables").read_text().splitlines()
        self.environment |= dict(line.split("=", 1) for line in lines)
        self.wait_for_workers()

    def prefix(self, host):
        """Runs a command on that host, in the caller's working folder."""
        namespaces = "--user", "--net", "--mount", "--preserve-credentials"
        return ["nsenter", f"--target={self._holders[host].pid}", *namespaces, "--wd=."]

    def on(self, host, script):
        command = [*self.prefix(host), "sh", "-ec", script]
        subprocess.run(command, check=True, cwd=self._folder, env=self.environment)

    def options(self, cwd):
        """For `commands.banditfleet` and `commands.started`, to run on the head."""
        return {"prefix": self.prefix("head"), "cwd": cwd, "env": self.environment}

    def processes(self, host):
        """All but the one that keeps the host's namespaces."""
        holder, found = self._holders[host].pid, []
        for process in psutil.process_iter():
            with suppress(OSError):
                on_host = _network_of(process.pid) == _network_of(holder)
                found += [process] * (on_host and process.pid != holder and is_alive(process))
        return found

    def fleet_processes(self, host):
        """Fork servers and machines."""
        return self._running(host, "banditfleet.runtime.children.processes")

    def worker(self, host):
        (process,) = self._running(host, "spawn_main")
        return process

    def kill_worker(self, host):
        """Its nanny starts another."""
        self.worker(host).kill()
        self._kills += 1

    def wait_for_workers(self):
        log = self._folder / "cluster.log"
        wait_until(lambda: log.read_text().count("Registered to:") == len(NODES) + self._kills)

    def _running(self, host, words):
        found = []
        for process in self.processes(host):
            with suppress(psutil.Error):
                found += [process] * (words in " ".join(process.cmdline()))
        return found

    def _add_host(self, name, unshare, script):
        script = f"cd /; {script}; ip link set lo up; echo up; cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = ["sh", "-c", 'exec "$@"', "sh", *unshare, "--net", "--mount", "sh", "-ec", script]
        holder = self.enter_context(subprocess.Popen(command, env=self.environment, **pipes))
        if holder.stdout.readline() != "up\n":
            pytest.skip("this needs unshare, ip, and the right to make network namespaces")
        self._holders[name] = holder
        self.callback(self._end_processes, name)
        (self._folder / f"{name}.pid").write_text(str(holder.pid))
        return holder.pid

    def _end_processes(self, host):
        while processes := self.processes(host):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)


def _network_of(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()
