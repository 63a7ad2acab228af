"""What users keep: config files, a batch job's files and a table cache, and how each is used."""

import contextlib
import json
import shlex

import yaml

from tests.release import served
from tests.release.checkpoints import stores
from tests.support import hub
from tests.support.processes import Server, run

# Every key, each with another value than its default.
EVERY_KEY = {
    "model": "acme/model",
    "pipeline-parallel-size": 2,
    "tensor-parallel-size": 8,
    "data-parallel-size": 3,
    "devices-per-host": 4,
    "device": "tpu",
    "tpu": "v6e:2x4",
    "slices": 6,
    "placement-group": "reserved",
    "ray-address": "127.0.0.1:6379",
    "host": "0.0.0.0",
    "grpc-port": 9100,
    "http-port": 8100,
    "api-key": ["first", "second"],
    "api-key-file": "keys.txt",
    "admin-key": "third",
    "admin-key-file": "admins.txt",
    "ssl-certfile": "chain.pem",
    "ssl-keyfile": "key.pem",
    "ssl-ca-certs": "clients.pem",
    "log-requests": False,
    "served-model-name": "assistant",
    "chat-template": "chat.jinja",
    "tool-call-parser": "llama3_json",
    "dtype": "bfloat16",
    "model-impl": "flax",
    "quantization": "int8",
    "kv-cache-dtype": "fp8",
    "enable-expert-parallel": True,
    "enable-lora": True,
    "lora-modules": ["sql=acme/sql", {"name": "chat", "path": "acme/chat", "base_model_name": "m"}],
    "max-loras": 5,
    "max-lora-rank": 32,
    "max-cpu-loras": 11,
    "speculative-config": {
        "method": "draft_model",
        "model": "acme/draft",
        "num_speculative_tokens": 4,
        "quantization": "fp8",
        "draft_tensor_parallel_size": 8,
        "max_model_len": 2048,
        "disable_by_batch_size": 32,
        "num_speculative_tokens_per_batch_size": [[1, 8, 4], [9, 32, 2]],
        "back_off": False,
    },
    "table-placement": "disk",
    "table-cache-dir": "tables",
    "load-format": "runai_streamer",
    "kernels": "jax",
    "max-model-len": 4096,
    "max-num-seqs": 48,
    "max-num-batched-tokens": 1024,
    "max-mixed-prefill-tokens": 128,
    "max-steps-in-flight": 7,
    "kv-cache-tokens": 65536,
    "gpu-memory-utilization": 0.8,
    "enable-prefix-caching": False,
    "compile-cache-dir": "programs",
    "placement-timeout": 61,
    "link-timeout": 16.5,
    "startup-timeout": 901,
    "failure-timeout": 17,
    "step-timeout": 301,
    "recovery-timeout": 902,
    "max-recoveries": 0,
    "max-queued-requests": 99,
    "drain-timeout": 26,
}
# A file as an editor on Windows saves it, with the other spellings; and the flags that it means.
BY_HAND = (
    """\ufeff---
# The staging server.
model: acme/model

pp: 2
TP:\t4
--dp: "3"
max_model_len: 4096  # A comment.
max-num-seqs: ~
no-enable-prefix-caching: yes
log-requests: Off
served-model-name: 1.10
api-key: 007
lora-modules: sql=acme/sql
speculative-config: '{"method": "eagle3", "model": "acme/head", "num_speculative_tokens": 3}'
""".replace("\n", "\r\n"),
    """acme/model -pp 2 -tp 4 -dp 3 --max-model-len 4096 --no-enable-prefix-caching
--no-log-requests --served-model-name 1.10 --api-key 007 --lora-modules sql=acme/sql
--speculative-config '{"method": "eagle3", "model": "acme/head", "num_speculative_tokens": 3}'
""",
)
NGRAMS = {
    "model": "acme/model",
    "speculative-config": {
        "method": "ngram",
        "num_speculative_tokens": 5,
        "prompt_lookup_min": 3,
        "prompt_lookup_max": 6,
    },
}

TABLE_URLS = {"s3": "s3://models/hybrid", "gs": "gs://models/hybrid", "hf": f"hf://{hub.NAME}"}


def as_flags(config):
    """The command line that a config file of plain keys stands for."""
    given = yaml.safe_load(config)
    lines = [given.pop("model")]
    for key, value in given.items():
        for each in value if isinstance(value, list) else [value]:
            text = shlex.quote(json.dumps(each) if isinstance(each, dict) else str(each))
            if isinstance(each, bool):
                lines.append(f"--{'' if each else 'no-'}{key}")
            else:
                lines.append(f"--{key} {text}")
    return "\n".join(lines) + "\n"


def batch_input():
    """Those called `late` end last, since they come last and are the longest."""

    def line(name, length, **body):
        url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = {"model": "llama", "max_tokens": length, "temperature": 0} | body
        request = {"custom_id": name, "method": "POST", "url": url, "body": body}
        return json.dumps(request, ensure_ascii=False)

    chat = [{"role": "user", "content": "Grüße"}]
    lines = [
        line("text", 2, prompt="One"),
        line("chat", 2, messages=chat),
        "",
        line("adapter", 2, prompt="Two", model="tuned"),
        line("refused", 2, prompt="Three", temperature=-1),
        line("no model", 2, prompt="Four", model="other"),
        '{"custom_id": "no url", "body": {}}',
        "not JSON",
        line("text", 2, prompt="The same id again"),
        line("late text", 24, prompt="Five"),
        line("late chat", 24, messages=chat),
        line("late adapter", 24, prompt="Six", model="tuned"),
    ]
    return "\n".join(lines) + "\n"


def run_batch(models, source, output):
    done = run("batch", source, output, "--model", models / "llama", *served.llama_flags(models))
    assert done.returncode == 0, done.stderr
    return done


@contextlib.contextmanager
def table_server(models, url, home, *more):
    """The hybrid from a URL, with `home` for the user's caches. Yields its file server too."""
    flags = [*more, "--served-model-name", "hybrid", "--table-placement", "disk", "--device", "cpu"]
    flags += ["--max-num-seqs", 1, "--max-num-batched-tokens", 1, "--kv-cache-tokens", 256]
    env = {"HF_HUB_OFFLINE": "0", "XDG_CACHE_HOME": str(home)}
    with stores(models, home) as files, Server(url, *flags, env=env) as server:
        server.ready()
        yield server, files


def table_facts(server):
    """The hybrid's identity, an answer that depends on its table, and the table's metrics."""
    result = server.client.generate(list(range(40, 60)), max_tokens=12, temperature=0)
    facts = served.identity(server) | {"tokens": str(result.token_ids)}
    # Asking for the status has brought the workers' counts up to date.
    return facts | {k: v for k, v in served.metric_names(server).items() if ":table_" in k}
