"""The real TPU compiler, without a TPU. Nothing here is run, only compiled."""

import importlib.util
import json
import subprocess
import sys

import pytest

from tests.support.kernels import LLAMA_3_70B

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("libtpu") is None, reason="libtpu is not built for this platform"
)


def compile_last_stage(tmp_path, config, *hardware):
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "tests.support.tpu_compile", tmp_path, *map(str, hardware)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-3000:]
    print(done.stdout)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    "hardware",
    [
        ("v5e:4x4", "v5litepod-16", 15.75, 1),
        pytest.param(("v6e:2x4", "v6e-8", 31.25, 2), marks=pytest.mark.slow),
        pytest.param(("tpu7x:2x2x1", "tpu7x-8", 94.75, 1), marks=pytest.mark.slow),
    ],
    ids=lambda hardware: hardware[0],
)
def test_a_70b_stage_compiles_with_the_pallas_kernel_and_a_donated_pool(tmp_path, hardware):
    report = compile_last_stage(tmp_path, LLAMA_3_70B, *hardware)
    for step in report["steps"]:
        assert step["pallas_calls"] == 1  # The layers are one scanned body.
        assert step["donated"] == report["pool"]
        assert step["temporaries"] < 2**29  # Too little for a copy of the pool or of a weight.
        assert step["arguments"] == pytest.approx(report["weights"] + report["pool"], rel=0.002)


@pytest.mark.slow
def test_heads_that_the_kernel_cannot_tile_are_padded_until_it_can(tmp_path):
    """Head size 64, and three KV heads on each device."""
    sizes = {"hidden_size": 2304, "num_attention_heads": 36, "num_key_value_heads": 12}
    config = (
        LLAMA_3_70B | sizes | {"num_hidden_layers": 2, "vocab_size": 1000, "intermediate_size": 512}
    )
    report = compile_last_stage(tmp_path, config, "v5e:2x2", "v5litepod-4", 15.75, 1)
    assert [step["pallas_calls"] for step in report["steps"]] == [1, 1]
