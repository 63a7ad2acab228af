"""The chart takes what `sliceway plan --helm-values` writes, and serves that very plan."""

import json

import pytest

from tests.deploy import helm
from tests.support.kernels import LLAMA_3_70B
from tests.support.processes import run


@pytest.mark.parametrize(
    ("flags", "slices", "hosts"),
    [
        ("--tpu v6e:4x4 --slices 2 -tp 4 --max-model-len 1000000 --no-log-requests", 2, 4),
        ("--tpu v6e:2x4 --devices-per-host 8 --gpu-memory-utilization 0.85", 1, 1),
        (
            "--tpu v6e:4x4 --enable-lora --max-loras 2 --admin-key hunter2-admin "
            '--speculative-config {"method":"ngram","num_speculative_tokens":3}',
            1,
            4,
        ),
    ],
)
def test_the_chart_deploys_the_plan(tmp_path, flags, slices, hosts):
    config = LLAMA_3_70B | {"max_position_embeddings": 2**20}
    (tmp_path / "config.json").write_text(json.dumps(config))
    values, server = tmp_path / "values.yaml", tmp_path / "server.yaml"
    common = ["plan", tmp_path, "--load-format", "dummy", "--api-key", "hunter2", *flags.split()]
    planned = json.loads(run(*common, "--json", "--helm-values", values).stdout)
    assert run(*common, "--helm-values").stdout == values.read_text()
    assert "hunter2" not in values.read_text()

    objects = helm.render(values)
    (workers,) = helm.cluster_spec(objects)["workerGroupSpecs"]
    assert (workers["replicas"], workers["numOfHosts"]) == (slices, hosts)
    server.write_text(helm.server_config(objects))
    assert json.loads(run("plan", "--config", server, "--json").stdout) == planned
