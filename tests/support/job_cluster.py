"""Ray as an operator starts it: `ray start --block` on hosts with their own networks and disks.

A program inside the namespaces starts the nodes, serves the hub, and obeys each line of its input.
It also forwards two loopback ports of the test's to the head, as `ssh -L` would.
"""

import contextlib
import json
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

from orchestrator.cluster import quiet
from tests.support import hub
from tests.support.installs import ROOT
from tests.support.processes import Family, wait_until

OUTSIDE, HEAD, *WORKERS, SPARE = (f"10.77.0.{n}" for n in range(1, 6))
API_KEY = "key-of-the-gateway"
_DISK = "/run/node"  # Where each node sees its own folder.


class JobCluster:
    def __init__(self, process, folder, token, dashboard_port, gateway_port):
        self._process, self._folder, self.token = process, folder, token
        self.url = f"http://127.0.0.1:{dashboard_port}"
        self.gateway = f"127.0.0.1:{gateway_port}"

    def disk(self, node):
        return self._folder / node

    def ask(self, command, *arguments):
        """Calls a method of `Hosts`."""
        print(json.dumps([command, *arguments]), file=self._process.stdin, flush=True)
        assert select.select([self._process.stdout], [], [], 60)[0], f"no answer to {command}"
        return json.loads(self._process.stdout.readline())

    def get(self, path):
        headers = {"Authorization": f"Bearer {self.token}"}
        request = urllib.request.Request(self.url + path, headers=headers)
        with urllib.request.urlopen(request, timeout=30) as reply:
            return json.load(reply)

    def listed(self, kind, but):
        """Ray's nodes, actors or placement groups, except those in one state."""
        found = self.get(f"/api/v0/{kind}")["data"]["result"]["result"]
        return [each for each in found if each["state"] != but]

    def start(self, *nodes):
        """On a busy machine a raylet may give up on its agents, so each node gets two tries."""
        retried = set()
        for node in nodes:
            self.ask("start", node)

        def joined():
            for node in nodes:
                if self.ask("exit_code", node) is not None:
                    assert node not in retried, (self.disk(node) / "start.log").read_text()
                    retried.add(node)
                    self.ask("start", node)
            with contextlib.suppress(OSError):
                return {node["node_ip"] for node in self.listed("nodes", but="DEAD")} >= {*nodes}

        wait_until(joined, 180)

    @contextlib.contextmanager
    def slowed(self, pid):
        """Leaves a worker just enough time to count as alive, so that its streams stay open."""
        self.ask("slow_down", pid)
        try:
            yield
        finally:
            self.ask("speed_up")


@contextlib.contextmanager
def job_cluster(folder, python, checkpoint):
    """A head without CPUs and two workers, which run `python` and have `checkpoint` on a hub."""
    token = secrets.token_hex(32)
    family = Family(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        shared = [port.fileno() for port in ports]
        command = ["bash", ROOT / "benchmarks" / "in_namespaces.sh", "--no-ray", 4]
        command += [sys.executable, "-m", __name__, folder, python, checkpoint, *shared]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = stack.enter_context(
            subprocess.Popen(map(str, command), env=family.env, cwd=ROOT, pass_fds=shared, **pipes)
        )
        stack.callback(family.kill)
        cluster = JobCluster(process, folder, token, *(port.getsockname()[1] for port in ports))
        cluster.start(HEAD)
        cluster.start(*WORKERS)
        yield cluster


class Hosts:
    def __init__(self, folder, python, hub_url):
        self._folder, self._python, self._hub_url = folder, python, hub_url
        self._nodes = {}
        self._full_speed = threading.Event()

    def start(self, node):
        disk = self._folder / node
        if node not in self._nodes:
            disk.mkdir()
            quiet.private_home(disk)  # Its files keep Ray from asking cloud metadata servers.
        env = os.environ | {
            "PATH": f"{self._python.parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": _DISK,
            "RAY_TMPDIR": _DISK,
            "XDG_CACHE_HOME": f"{_DISK}/cache",
            "HF_HOME": f"{_DISK}/hub",
            "HF_HUB_CACHE": f"{_DISK}/hub/models",
            "HF_ENDPOINT": self._hub_url,
            "HF_HUB_OFFLINE": "0",
            # No index can be reached. To pip, this 0 means "build with what is installed".
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",
        }
        flags = ["--address", f"{HEAD}:6379", "--num-cpus", "1"]
        if node == HEAD:
            flags = ["--head", "--dashboard-host", HEAD, "--num-cpus", "0"]
            env |= {"SLICEWAY_API_KEY": API_KEY, "HF_TOKEN": hub.TOKEN}
            env |= {"CC": "/no/compiler", "CXX": "/no/compiler"}  # It runs no kernels.
        mounted = f'mkdir -p {_DISK} && mount --bind "$0" {_DISK} && cd {_DISK} && exec "$@"'
        command = ["ip", "netns", "exec", node, "sh", "-c", mounted, disk, self._python]
        command += ["-m", "ray.scripts.scripts", "start", "--block", "--node-ip-address", node]
        command += ["--object-store-memory", "100000000", *flags]
        with (disk / "start.log").open("w") as log:
            self._nodes[node] = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def terminate(self, node):
        self._nodes[node].terminate()

    def exit_code(self, node):
        return self._nodes[node].poll()

    def is_running(self, pid):
        return Path(f"/proc/{pid}/exe").exists()

    def slow_down(self, pid):
        def stutter(full_speed):
            while not full_speed.is_set():
                os.kill(pid, signal.SIGSTOP)
                full_speed.wait(1)
                os.kill(pid, signal.SIGCONT)
                time.sleep(0.03)

        self._full_speed = threading.Event()
        _in_background(stutter, self._full_speed)

    def speed_up(self):
        self._full_speed.set()


def _in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _forward(listener, port):
    def relay(near):
        with contextlib.suppress(OSError), near, socket.create_connection((HEAD, port), 30) as far:
            other = {near: far, far: near}
            while ready := select.select(list(other), [], [], 600)[0]:
                for end in ready:
                    if not (data := end.recv(1 << 16)):
                        return
                    other[end].sendall(data)

    while True:
        _in_background(relay, listener.accept()[0])


def main(folder, python, checkpoint, *listeners):
    for descriptor, port in zip(listeners, (8265, 9000), strict=True):
        _in_background(_forward, socket.socket(fileno=int(descriptor)), port)
    with hub.gated_hub(Path(checkpoint), OUTSIDE) as (url, _):
        hosts = Hosts(Path(folder), Path(python), url)
        for line in sys.stdin:
            command, *arguments = json.loads(line)
            print(json.dumps(getattr(hosts, command)(*arguments)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
