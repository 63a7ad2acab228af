import gzip
import json
import signal
import subprocess
from contextlib import closing

import pytest
from jax.profiler import ProfileData

from sliceway import SlicewayError
from tests.support import reference, web
from tests.support.checkpoints import SMOLLM
from tests.support.processes import SLICEWAY, run, wait_until

ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


def test_the_metrics_count_what_happened(server, client):
    assert web.get(f"{server.url}/health").json == {"healthy": True, "detail": ""}
    before, prompt = web.metrics(server.url), reference.prompts([40], seed=7)[0]
    steps = client.status().workers[1].steps
    client.generate(prompt, max_tokens=5, ignore_eos=True)
    web.post(
        f"{server.url}/v1/completions", {"prompt": prompt, "max_tokens": 3, "ignore_eos": True}
    )
    web.post(f"{server.url}/v1/completions", {"prompt": []})
    assert client.status().workers[1].steps == steps + 8
    after = web.metrics(server.url)
    change = {key: value - before.get(key, 0) for key, value in after.items()}
    for key, expected in {
        ("vllm:prompt_tokens_total",): 80,
        ("vllm:generation_tokens_total",): 8,
        ("vllm:prefix_cache_queries_total",): 80,
        ("vllm:prefix_cache_hits_total",): 32,
        ("vllm:time_to_first_token_seconds_count",): 2,
        ("vllm:inter_token_latency_seconds_count",): 6,
        ("vllm:request_queue_time_seconds_count",): 2,
        ("vllm:request_success_total", "length"): 2,
        ("sliceway:request_errors_total", "INVALID_ARGUMENT"): 1,
    }.items():
        assert change[key] == expected, key
    first, between, whole = (
        change[f"vllm:{name}_seconds_sum",]
        for name in ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
    )
    assert 0 < first < first + between <= whole
    for stage in "01":
        for activity in ("compute", "transfer", "idle"):
            assert change["sliceway:stage_seconds_total", activity, "0", stage] > 0
    assert f'model_name="{SMOLLM}"' in web.get(f"{server.url}/metrics").body.decode()

    with closing(client.stream(prompt, **ENDLESS)) as stream:
        next(stream)
        busy = web.metrics(server.url)
    assert (busy["vllm:num_requests_running",], busy["vllm:num_requests_waiting",]) == (1, 0)
    assert 3 / 512 <= busy["vllm:kv_cache_usage_perc",] < 0.5
    aborted = "vllm:request_success_total", "abort"
    wait_until(lambda: web.metrics(server.url)[aborted] == after[aborted] + 1)


def test_the_log_has_request_ids_but_no_prompts(server, client):
    secret, url = "zqxsecretzqx", f"{server.url}/v1/completions"
    result = client.generate(secret, max_tokens=2, ignore_eos=True, cache_salt=secret)
    with pytest.raises(SlicewayError, match=secret):
        client.generate("Hi", json_schema={"type": secret}, request_id="refused-1")
    named = web.post(url, {"prompt": secret, "max_tokens": 1}, {"X-Request-Id": "mine-2"})
    forged = web.post(url, {secret: 1, "prompt": "Hi"}, {"X-Request-Id": f"{secret} ERROR forged"})
    assert (named.headers["x-request-id"], named.json["id"]) == ("mine-2", "cmpl-mine-2")
    for line in (
        f"Request {result.request_id}: length after",
        "Request refused-1: INVALID_ARGUMENT",
        "Request mine-2: ",
        f"Request {forged.headers['x-request-id']}: INVALID_ARGUMENT",
    ):
        assert line in server.log
    assert secret not in server.log


def test_status_watch_draws_the_stages_at_work(server, client):
    command = [SLICEWAY, "status", "--watch", "--server", server.address]
    with closing(client.stream("Hi", **ENDLESS)) as stream:
        next(stream)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
            lines = []
            while sum("layers 15-29" in line for line in lines) < 2:
                lines.append(watch.stdout.readline())
                assert lines[-1]
            watch.send_signal(signal.SIGINT)
            watch.communicate(timeout=60)  # Closing the pipe instead would race with the signal.
    frame = "".join(lines).rpartition(f"{SMOLLM}: ready")[2]
    assert watch.returncode == 130
    assert all(part in frame for part in ("1 running", "stage 0", "→", "stage 1", "█", "transfer"))
    assert "; 0 tokens/s" not in frame


def test_profile_saves_a_trace_of_every_host(server, client, tmp_path):
    with closing(client.stream("Hi", **ENDLESS)) as stream:
        next(stream)
        done = run("profile", "--server", server.address, "--seconds", 1, "--output", tmp_path)
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "plugins" / "profile").iterdir()
    assert sorted(done.stdout.split()) == sorted(map(str, folder.iterdir()))
    for stage in (0, 1):
        name = f"replica0-stage{stage}-host0"
        planes = ProfileData.from_file(str(folder / f"{name}.xplane.pb")).planes
        events = {event.name for plane in planes for line in plane.lines for event in line.events}
        assert "step" in events
        assert any("run_sample" in e or "(sample)" in e for e in events) == (stage == 1)
        assert json.loads(gzip.decompress((folder / f"{name}.trace.json.gz").read_bytes()))
    refused = run("profile", "--server", server.address, "--seconds", 61, "--output", tmp_path)
    assert (refused.returncode, "up to 60 s" in refused.stderr) == (1, True)
