"""A user's program: serves weights that each host takes from a file in an order of its own.

It stands in for the `sliceway` command, and notes each call of its factory in the file CALLS.
"""

import os
import random
import sys

from safetensors.numpy import load_file

from orchestrator.api import serve

_, model, _, grpc_port, _, http_port, address, path, calls = sys.argv[1:]


def weights():
    with open(calls, "a") as log:
        print(os.getpid(), file=log)
    pairs = list(load_file(path).items())
    return random.Random(os.getpid()).sample(pairs, len(pairs))


serve(
    model,
    weights=weights,
    grpc_port=int(grpc_port),
    http_port=int(http_port),
    ray_address=address,
    pipeline_parallel_size=2,
    tensor_parallel_size=2,
    devices_per_host=1,
    max_num_seqs=4,
    max_num_batched_tokens=8,
    kv_cache_tokens=256,
)
