"""A Ray cluster of several nodes on this machine.

It runs as a program of its own, so that Ray's processes have a private home and one parent. It
prints the address, then answers each line of input with the number of placement groups in use.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from orchestrator.cluster import quiet
from tests.support.processes import Family


class RayCluster:
    def __init__(self, process, home):
        self._process = process
        self.address = self._answer()
        self.env = {"RAY_AUTH_TOKEN": (home / ".ray" / "auth_token").read_text()}

    def placement_groups(self):
        print(file=self._process.stdin, flush=True)
        return int(self._answer())

    def _answer(self):
        return next(line[2:].strip() for line in self._process.stdout if line.startswith("= "))


@contextlib.contextmanager
def ray_cluster(home, nodes):
    """A head without CPUs, and `nodes` nodes of two."""
    # Ray notes its address here, for later commands to find. Socket paths in it must be short.
    scratch = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
    family = Family(**quiet.private_home(home), RAY_TMPDIR=scratch.name)
    command = [sys.executable, "-m", "tests.support.ray_cluster", str(nodes)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with scratch, subprocess.Popen(command, env=family.env, **pipes) as process:
        try:
            yield RayCluster(process, home)
        finally:
            family.kill()


def main():
    import ray
    from ray.cluster_utils import Cluster

    os.chdir(Path.home())
    small = {"object_store_memory": 100 << 20, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **small})
    for _ in range(int(sys.argv[1])):
        cluster.add_node(num_cpus=2, wait=False, **small)
    cluster.wait_for_nodes(120)
    ray.init(cluster.address, log_to_driver=False)
    print("=", cluster.address, flush=True)
    for _ in sys.stdin:
        groups = ray.util.placement_group_table().values()
        print("=", sum(group["state"] != "REMOVED" for group in groups), flush=True)


if __name__ == "__main__":
    main()
