"""`sliceway plan`, judged by the TPU compiler and by what a CPU stage really allocates."""

import gc
import json

import jax
import pytest
import yaml

from orchestrator.config.settings import Settings
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.model import inspect_model
from orchestrator.planning.planner import plan_on
from orchestrator.planning.report import make_report
from tests.support.checkpoints import copy_of, edit_tensors
from tests.support.hybrid import FULL_SIZE
from tests.support.kernels import LLAMA_3_8B, LLAMA_3_70B, LLAMA_3_405B
from tests.support.plans import mesh_of
from tests.support.processes import run
from tests.support.tpu_compile import needs_compiler
from workers.loading.loader import load_stage
from workers.runtime.runner import StageRunner
from workers.runtime.stage import Stage


@pytest.fixture
def plan(tmp_path):
    def call(config, *flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return run("plan", tmp_path, "--load-format", "dummy", *flags)

    return call


def test_a_plan_is_drawn_with_its_bound_labelled(plan):
    done = plan(LLAMA_3_405B, "--tpu", "v6e:4x8", "--slices", 2)
    assert done.returncode == 0
    for part in (
        "-pp 2 -tp 32, on 16 host(s)",
        "0-62",
        "63-125",
        "█",
        "Fits",
        "fp8 saves nothing",
        "Roofline bound",
    ):
        assert part in done.stdout


def test_the_bound_is_the_weights_over_the_chips_peaks(plan):
    report = json.loads(plan(LLAMA_3_70B, "--tpu", "v6e:2x4", "--json").stdout)
    table, layers = 128_256 * 8192, 70_553_706_496 - 2 * 128_256 * 8192  # Published parameters.
    bound = report["tokens_per_s_bound"]
    assert bound["one_stream"] == pytest.approx(8 * 1.64e12 / 2 / (layers + table), rel=0.001)
    assert bound["prefill"] == pytest.approx(8 * 920e12 / 2 / layers, rel=0.001)
    assert sum(report["stages"][0]["bytes_read_per_host"]) == pytest.approx(141.1e9, rel=0.001)


def test_what_does_not_fit_says_by_how_much_and_each_remedy_works(plan):
    done = plan(LLAMA_3_70B, "--tpu", "v5e:2x4", "-pp", 1, "--json")
    report = json.loads(done.stdout)
    (stage,) = report["stages"]
    needed = sum(stage[f"{part}_bytes_per_device"] for part in ("weight", "kv", "scratch"))
    assert (done.returncode, report["fits"], report["kv_cache_tokens"]) == (1, False, 0)
    assert report["shortfall_bytes_per_device"] == needed - int(0.9 * 15.75 * 2**30)
    remedies = [remedy.partition(": ")[0] for remedy in report["remedies"]]
    assert remedies[:2] == ["--tpu v5e:2x4 --slices 2", "--tpu v5e:4x4"]
    assert remedies[-1] == "--quantization int8"
    for flags in remedies[:2]:
        assert plan(LLAMA_3_70B, *flags.split()).returncode == 0


def test_a_plan_shows_what_8_bits_save_in_each_layout(plan, tmp_path):
    def report(*flags):
        return json.loads(plan(LLAMA_3_70B, "--tpu", "v6e:2x4", "--json", *flags).stdout)

    (rules := tmp_path / "rules.yaml").write_text("- weight_qtype: int8")
    values = tmp_path / "values.yaml"
    flags = ["--kv-cache-dtype", "fp8", "--quantization", rules, "--helm-values", values]
    narrow, wide = report("-tp", 4, *flags), report("-tp", 8, "--kv-cache-dtype", "fp8")
    # A key and a value of 128 features, for each KV head on a device and each layer of a stage.
    layers = max(stop - start for start, stop in (stage["layers"] for stage in narrow["stages"]))
    choices = narrow["kv_cache_by_dtype"]
    assert [each["bytes_per_token"] for each in choices.values()] == [1024 * layers, 512 * layers]
    assert narrow["kv_cache_tokens"] == pytest.approx(2 * choices["auto"]["kv_cache_tokens"], 0.001)
    assert (narrow["kv_cache_dtype"], narrow["warnings"]) == ("fp8", [])
    weights = 4 * sum(stage["weight_bytes_per_device"] for stage in narrow["stages"])
    assert weights == pytest.approx(70_553_706_496 + 128_256 * 8192, rel=0.003)
    server = yaml.safe_load(values.read_text())["server"]
    assert server["quantization"] == '[{"weight_qtype":"int8"}]'

    assert [each["bytes_per_token"] for each in wide["kv_cache_by_dtype"].values()] == [
        512 * 80
    ] * 2
    assert wide["kv_cache_dtype"] == "bfloat16"
    assert "would save nothing here" in wide["warnings"][0]


def test_the_faults_that_loading_would_find_are_reported(tiny, tmp_path):
    folder = copy_of(tiny("llama"), tmp_path)
    (folder / "tokenizer.json").write_text("{")
    assert "cannot load the tokenizer" in run("plan", folder, "--tpu", "v6e:2x2").stderr

    def spoil(tensors):
        del tensors["model.norm.weight"]
        tensors["lm_head.weight"] = tensors["lm_head.weight"][1:].clone()

    edit_tensors(folder / "model.safetensors", spoil)
    done = run("plan", folder, "--tpu", "v6e:2x2")
    assert (done.returncode, done.stdout) == (1, "")
    assert "missing tensors: model.norm.weight. wrong shapes: lm_head.weight" in done.stderr


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen2", {"dtype": "bfloat16"}),
        ("qwen2", {"kernels": "jax", "dtype": "float32"}),
        ("qwen3_moe", {"quantization": "int8", "kv_cache_dtype": "fp8"}),
    ],
    ids=str,
)
def test_on_cpu_planned_bytes_are_the_bytes_allocated_and_read(tiny, name, flags):
    layout = Settings(
        pipeline_parallel_size=2, tensor_parallel_size=3, kv_cache_tokens=100, **flags
    )
    model, kernels = inspect_model(str(tiny(name)), layout), layout.kernels
    hardware = Hardware("cpu", "cpu", 8 << 30, has_native_kernels=True)
    planned = plan_on(model, layout, hardware)
    reports = make_report(model, layout, hardware, planned).stages

    def allocated():
        shards = (shard for array in jax.live_arrays() for shard in array.addressable_shards)
        buffers = {s.data.unsafe_buffer_pointer(): s.data for s in shards if s.device.id == 2}
        return sum(buffer.nbytes for buffer in buffers.values())

    kept = []
    gc.collect()  # Arrays of earlier tests must not go between two counts.
    for stage, report in zip(planned.stages, reports, strict=True):
        before, mesh = allocated(), mesh_of(stage)
        weights, load = load_stage(stage, mesh)
        assert allocated() - before == report.weight_bytes_per_device
        kept.append(StageRunner(Stage(stage, mesh, kernels).programs, weights))
        caches = report.kv_bytes_per_device + report.request_bytes_per_device
        assert allocated() - before == report.weight_bytes_per_device + caches
        assert [load.bytes_read] == report.bytes_read_per_host


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "tpu"),
    [(LLAMA_3_8B, "v6e:1x1"), (LLAMA_3_70B, "v5e:4x4"), (LLAMA_3_405B, "v5p:2x2x4")],
    ids=["8B", "70B", "405B"],
)
def test_the_compiler_agrees_on_the_bytes_and_on_both_sides_of_the_boundary(plan, config, tpu):
    """With all of a device's memory to plan with, so that both have the same limit."""
    flags = ["--tpu", tpu, "-pp", 1, "--gpu-memory-utilization", 1, "--compile", "--json"]
    report = json.loads(plan(config, *flags).stdout)
    (stage,) = report["stages"]
    compiled, kv = stage["compiled"], stage["kv_bytes_per_device"]
    assert (report["fits"], compiled["refusal"], compiled["donated_bytes"]) == (True, "", kv)
    planned = stage["weight_bytes_per_device"] + kv
    print(planned / compiled["argument_bytes"], stage)
    assert planned == pytest.approx(compiled["argument_bytes"], rel=0.01)
    assert compiled["scratch_bytes"] <= stage["scratch_bytes_per_device"]
    # By the compiler's own figures, the devices are then full to within 1%.
    used = compiled["argument_bytes"] + compiled["scratch_bytes"]
    assert 0.99 * report["device_bytes"] < used <= report["device_bytes"]

    # It checks one program at a time, so it refuses only once the arguments leave no room.
    tokens = report["kv_cache_tokens"] * (1 + stage["scratch_bytes_per_device"] / kv)
    done = plan(config, *flags, "--kv-cache-tokens", int(tokens) + 1024)
    report = json.loads(done.stdout)
    assert (done.returncode, report["fits"]) == (1, False)
    assert "exceeds available HBM" in report["stages"][0]["compiled"]["refusal"]


ON_V6E = ["--tpu", "v6e:2x4", "-tp", "8", "--enable-expert-parallel", "--json"]


def test_a_large_table_takes_disk_and_no_device_memory(plan):
    on_disk = json.loads(plan(FULL_SIZE, *ON_V6E).stdout)
    (stage,) = on_disk["stages"]
    assert (on_disk["fits"], stage["table_bytes_on_disk"]) == (True, 320_001_536 * 160)
    assert on_disk["state_slots"] == 256
    # The published figure is about 110 MiB a request.
    states = 256 + on_disk["saved_states"]
    assert stage["state_bytes_per_device"] * 8 / states == pytest.approx(110 << 20, rel=0.1)
    held = json.loads(plan(FULL_SIZE, *ON_V6E, "--table-placement", "device").stdout)
    more = held["stages"][0]["weight_bytes_per_device"] - stage["weight_bytes_per_device"]
    assert more == 320_001_536 // 8 * 256  # A row is padded to whole lanes.
    assert not held["fits"]
    assert "--table-placement disk" in str(held["remedies"])


@needs_compiler
@pytest.mark.slow
def test_the_compiler_agrees_that_the_table_is_not_on_the_chips(plan):
    report = json.loads(plan(FULL_SIZE, *ON_V6E, "--compile").stdout)
    (stage,) = report["stages"]
    assert (report["fits"], stage["compiled"]["refusal"]) == (True, "")
    planned = sum(stage[f"{kind}_bytes_per_device"] for kind in ("weight", "kv", "state"))
    assert stage["compiled"]["argument_bytes"] == pytest.approx(planned, rel=0.01)
