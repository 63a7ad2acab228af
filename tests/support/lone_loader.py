"""One of two hosts of a stage. Host 1 loads and prints a report; host 0 never loads at all.

So if loading needed a collective, host 1 would hang.
"""

import json
import os
import re
import sys
from pathlib import Path

import psutil

from tests.support import plans
from workers.loading.loader import load_stage
from workers.messages.startup import HostSetup
from workers.runtime.host import start_jax


def peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


folder, coordinator, rank = sys.argv[1:]
mesh = start_jax(HostSetup("cpu", "auto", 1, "127.0.0.1", int(rank), 2, coordinator, 2, None, 120))
if rank == "1":
    (plan,) = plans.plan(folder, width=2)
    me = psutil.Process()
    memory, read = me.memory_info().rss, me.io_counters().read_chars
    weights, report = load_stage(plan, mesh)
    print(
        json.dumps(
            {
                "reported": report.bytes_read,
                "read": me.io_counters().read_chars - read,
                "placed": sum(array.addressable_data(0).nbytes for array in weights.values()),
                "peak": peak_memory() - memory,
            }
        ),
        flush=True,
    )
    os._exit(0)
sys.stdin.read()
