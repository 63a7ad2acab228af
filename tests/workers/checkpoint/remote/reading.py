"""Opens and reads remote checkpoints as the controller and a host do, but with short pauses."""

import pickle
import traceback
from math import prod

import numpy as np
import pytest
from safetensors.numpy import load_file

from workers.checkpoint.index import list_tensors, open_reader, open_remote
from workers.checkpoint.reader import Read, Region
from workers.checkpoint.retries import Retry
from workers.checkpoint.sources import ignore_progress
from workers.errors import CheckpointError

BRISK = Retry(attempts=6, first_pause_s=0.001)


def opened(url, retry=BRISK):
    """The source, and a read of each whole tensor."""
    source = open_remote(url, retry)
    return source, whole_reads(source)


def whole_reads(source):
    return [
        Read(name, tensor, Region(0, prod(tensor.shape[:1]), 0, prod(tensor.shape[1:])))
        for name, tensor in sorted(list_tensors(source).items())
    ]


def host_reader(source):
    return open_reader(pickle.loads(pickle.dumps(source)), ignore_progress)


def assert_reads(folder, source, reads):
    """A host gets what safetensors finds in `folder`. Returns the bytes that it fetched."""
    stored = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    reader = host_reader(source)
    assert reads
    for (name, _, region), found in zip(reads, list(reader.stream(reads)), strict=True):
        matrix = stored[name].reshape(len(np.atleast_1d(stored[name])), -1)
        expected = matrix[region.top : region.bottom, region.left : region.right]
        np.testing.assert_array_equal(found, expected, strict=True)
    return reader.bytes_read


def refusal(message, action, *arguments):
    """All that could be logged of the error."""
    with pytest.raises(CheckpointError, match=message) as caught:
        action(*arguments)
    return "".join(traceback.format_exception(caught.value))
