"""What operators and routers see of a server with random weights, adapters and speculation."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import web
from tests.support.processes import SMALL, Server, run, wait_until

pytestmark = pytest.mark.slow

KEY = "key-from-vllm"


@pytest.fixture(scope="module")
def server(tiny, lora):
    base = tiny("llama")
    # It is its own draft, so every draft token is right.
    draft_request = {"model": str(base), "num_speculative_tokens": 3, "back_off": False}
    flags = [
        *("--load-format", "dummy", "--speculative-config", json.dumps(draft_request)),
        *("--failure-timeout", 300, "--max-loras", 1, "--lora-modules"),
        *(f"{name}={lora(base, 'stabilized', seed=n)}" for n, name in enumerate("abcd")),
    ]
    with Server(base, *SMALL, *flags, env={"VLLM_API_KEY": KEY}, api_key=KEY) as server:
        server.ready()
        yield server


def test_the_log_and_the_status_say_that_the_weights_are_random(server):
    assert "WARNING The weights are random" in server.log
    command = ["status", "--server", server.address, "--api-key", KEY]
    assert "weights are random" in run(*command).stdout
    assert json.loads(run(*command, "--json").stdout)["random_weights"] is True


def test_vllms_variable_guards_the_server_and_stays_out_of_the_log(server):
    assert web.get(f"{server.url}/v1/models").status == 401
    assert web.get(f"{server.url}/v1/models", {"Authorization": f"Bearer {KEY}"}).status == 200
    assert "VLLM_API_KEY" in server.log and KEY not in server.log


def test_an_endpoint_picker_sees_which_adapters_run_and_which_wait(server):
    def picked():
        """The slots, the running and the waiting."""
        families = text_string_to_metric_families(web.get(f"{server.url}/metrics").body.decode())
        (info,) = (family for family in families if family.name == "vllm:lora_requests_info")
        (sample,) = info.samples
        assert info.type == "gauge" and began <= sample.value <= time.time()
        names = ("max_lora", "running_lora_adapters", "waiting_lora_adapters")
        return [sample.labels[name] for name in names]

    def held():
        found = web.metrics(server.url)
        return found["vllm:num_requests_running",] + found["vllm:num_requests_waiting",]

    began = time.time()
    assert picked() == ["1", "", ""]
    worker = psutil.Process(server.ready().workers[0].pid)
    with ThreadPoolExecutor(5) as pool:
        worker.suspend()  # So that no request ends meanwhile.
        try:
            answers = []
            for name in ("b", "c", "a", "c", ""):
                answers.append(pool.submit(server.client.generate, [5], lora=name, max_tokens=4))
                wait_until(lambda: held() == len(answers))
            assert picked() == ["1", "b", "a,c"]
        finally:
            worker.resume()
        assert all(answer.result(120).token_ids for answer in answers)
    wait_until(lambda: picked() == ["1", "", ""])


def test_the_benchmark_reports_no_zeros_between_tokens_of_one_step(server):
    before = server.client.status().speculation.accepted_tokens
    load = ["--clients", 1, "--requests", 2, "--prompt-tokens", 4, "--max-tokens", 41]
    command = ["bench", "--server", server.address, "--api-key", KEY, "--temperature", 0, *load]
    report = json.loads(run(*command, "--json").stdout)
    assert server.client.status().speculation.accepted_tokens - before > 41
    assert report["output_tokens"] == 82
    assert report["time_between_tokens_ms"]["p50"] > 0
