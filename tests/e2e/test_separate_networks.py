"""Hosts with addresses of their own, in network namespaces."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from orchestrator.cluster import quiet
from tests.support import reference
from tests.support.processes import SLICEWAY, SMALL, Family

UNSHARE = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]


def can_make_namespaces():
    if not (shutil.which("unshare") and shutil.which("ip")):
        return False
    probe = [*UNSHARE, "ip", "link", "add", "probe", "type", "veth"]
    return subprocess.run(probe, capture_output=True, timeout=30).returncode == 0


@pytest.mark.skipif(not can_make_namespaces(), reason="needs iproute2 and network namespaces")
def test_f3_hosts_find_each_other_and_a_blocked_link_is_named(smollm, tmp_path):
    family = Family(
        **quiet.private_home(tmp_path),
        PATH=f"{Path(SLICEWAY).parent}{os.pathsep}{os.environ['PATH']}",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1",
    )
    script = Path(__file__).with_name("hosts_in_namespaces.sh")
    flags = [smollm, "--dtype", "float32", "--temperature", "0", "--max-tokens", "12", *SMALL]
    try:
        done = subprocess.run(
            [*UNSHARE, "bash", script, *flags],
            env=family.env,
            capture_output=True,
            text=True,
            timeout=400,
        )
    finally:
        family.kill()

    tokenizer = AutoTokenizer.from_pretrained(smollm)
    expected = tokenizer.decode(reference.greedy(smollm, tokenizer.encode("Snow is")))
    assert done.stdout == f"{expected}\nexit code 1\nexit code 1\n", done.stderr
    assert re.search(
        r"link is blocked.* from stage 0 host 0 \(10.77.0.2\) to stage 1 host 0 \(10.77.0.3\)",
        done.stderr,
    )
    assert "from stage 0 host 1 (10.77.0.3) to stage 0 host 0 (10.77.0.2)" in done.stderr
    assert "Traceback" not in done.stderr
