"""The chart refuses a layout exactly when the planner would, on that hardware, for any model."""

import itertools
import json
import random
from dataclasses import replace

import pytest
import yaml

from orchestrator.config.settings import Settings, UsageError
from orchestrator.planning.hardware import GENERATIONS, Hardware, SliceShape
from orchestrator.planning.model import inspect_model
from orchestrator.planning.planner import choose_layout
from tests.deploy.helm import evaluate
from tests.support.kernels import LLAMA_3_70B
from workers.errors import LayoutError

SHAPES = [
    *(SliceShape(GENERATIONS["v6e"], each) for each in ("1x1", "2x2", "2x4", "4x4", "4x8")),
    SliceShape(GENERATIONS["v5e"], "2x4", one_host=True),
    *(SliceShape(GENERATIONS["v5p"], each) for each in ("2x2x1", "2x2x4")),
    *(SliceShape(GENERATIONS["tpu7x"], each) for each in ("2x2x1", "2x2x2", "2x2x4")),
]
CHOICES = {
    "tensor-parallel-size": (1, 2, 3, 4, 6, 8, 16, 32),
    "pipeline-parallel-size": (1, 2, 3, 4, 8),
    "data-parallel-size": (1, 2, 3, 4),
    "devices-per-host": (1, 2, 4, 8),
    "max-steps-in-flight": (1, 2, 4),
    "speculative-config": [
        form({"method": "ngram", "num_speculative_tokens": 2, "draft_tensor_parallel_size": width})
        for width in (1, 2, 4, 8)
        for form in (dict, json.dumps)
    ],
}


def clusters(device):
    """Pairs of the chart's values and the hardware that they give. Its memory is left unknown."""
    if device == "tpu":
        for shape, slices in itertools.product(SHAPES, (1, 2, 3)):
            tpu = {"generation": shape.generation.name, "topology": shape.topology}
            values = {"tpu": tpu | {"hostsPerSlice": shape.hosts, "slices": slices}}
            yield values, replace(Hardware.of_slices(shape, slices), memory=0)
        return
    for workers, gpus in itertools.product((1, 2, 3, 8), (1, 2, 4, 6, 8)):
        values = {"cpu": {"workers": workers}}
        if device == "gpu":
            values["worker"] = {"resources": {"limits": {"nvidia.com/gpu": gpus}}}
        yield values, Hardware(device, device, 0, (gpus if device == "gpu" else 1,) * workers)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has layers and heads enough for every layout here."""
    folder = tmp_path_factory.mktemp("config")
    (folder / "config.json").write_text(json.dumps(LLAMA_3_70B))
    return inspect_model(str(folder), Settings(load_format="dummy"))


def planner_accepts(model, config, hardware):
    flags = {key.replace("-", "_"): value for key, value in config.items() if key != "model"}
    if isinstance(flags.get("speculative_config"), dict):
        flags["speculative_config"] = json.dumps(flags["speculative_config"])
    try:
        layout = choose_layout(model, Settings(**flags), hardware)
    except (LayoutError, UsageError):
        return False
    return layout.num_hosts <= hardware.room(layout.host_devices)


@pytest.mark.parametrize("device", ["tpu", "gpu", "cpu"])
@pytest.mark.parametrize("count", [300, pytest.param(4000, marks=pytest.mark.slow)])
def test_the_chart_and_the_planner_agree_on_which_layouts_work(model, device, count):
    rng, cases = random.Random(count), []
    for values, hardware in rng.choices(list(clusters(device)), k=count):
        server = {key: rng.choice(each) for key, each in CHOICES.items() if rng.random() < 0.4}
        cases.append((values | {"model": "m", "server": server}, hardware))
    rendered = evaluate(["sliceway.layoutProblem", "sliceway.config"], [v for v, _ in cases])

    for (values, hardware), (problem, text) in zip(cases, rendered, strict=True):
        config = yaml.safe_load(text)
        assert config["device"] == device
        assert (not problem) == planner_accepts(model, config, hardware), (values, problem)
    assert count / 10 < sum(not problem for problem, _ in rendered) < count * 9 / 10
