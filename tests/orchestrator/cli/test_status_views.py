import json

import pytest
from rich.console import Console

from orchestrator.cli.status import draw, show
from sliceway.status import read_status
from sliceway.v1 import inference_pb2 as pb

STARTING = {"state": pb.STATE_STARTING}
READY = {"state": pb.STATE_READY, "weights_fingerprint": "f", "kv": {"total_pages": 4}}


@pytest.mark.parametrize("fields", [STARTING, READY], ids=["starting", "ready"])
@pytest.mark.parametrize("random", [False, True])
def test_every_view_says_when_the_weights_are_random(capsys, fields, random):
    status = read_status(pb.GetStatusResponse(model="m", random_weights=random, **fields))
    show(status, as_json=False)
    assert ("weights are random" in capsys.readouterr().out) == random
    Console().print(draw(status, status, 1))
    assert ("weights are random" in capsys.readouterr().out) == random
    show(status, as_json=True)
    assert json.loads(capsys.readouterr().out)["random_weights"] is random
