"""One batch job in three runs: killed, stopped, and left to finish."""

import signal
import subprocess
from contextlib import contextmanager

import pytest
from transformers import AutoTokenizer

from tests.orchestrator.batch.samples import jsonl, records, request
from tests.support import reference
from tests.support.checkpoints import with_tokenizer
from tests.support.processes import SLICEWAY, Family, run, wait_until
from tests.support.streams import LONG_CONTEXT

pytestmark = pytest.mark.slow

SECRET = "Xylophones whisper"
CHAT = [{"role": "user", "content": SECRET}]
GREEDY = {"temperature": 0, "max_tokens": reference.NEW_TOKENS}
GREEDY |= {"ignore_eos": True, "return_token_ids": True}
PROMPTS = reference.prompts()
SLOW_TOKENS = 1000
CONFIG = """
served-model-name: tiny
max-num-seqs: 4
max-num-batched-tokens: 8
kv-cache-tokens: 2048
max-queued-requests: 6
drain-timeout: 60
"""


def write_input(path):
    """Returns the prompt of each plain line, by its custom_id."""
    plain = {f"plain-{n}": PROMPTS[n % 3] for n in range(200)}
    text = jsonl(
        request("slow", prompt=PROMPTS[0], **GREEDY | {"max_tokens": SLOW_TOKENS}),
        request("chat", "/v1/chat/completions", model="tiny", messages=CHAT, stream=True, **GREEDY),
        "",
        f'{{"custom_id": "cut", "body": {{"prompt": "{SECRET}',
        request("chat", prompt=SECRET),
        request("refused", prompt=SECRET, temperature=-1),
        request("elsewhere", model="other", prompt=SECRET),
        request("many", prompt=PROMPTS[:2], n=3, **GREEDY),
        *(request(name, prompt=prompt, **GREEDY) for name, prompt in plain.items()),
    )
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return plain


@contextmanager
def started(arguments, log):
    family = Family()
    with log.open("a") as file:
        command = [SLICEWAY, *map(str, arguments)]
        process = subprocess.Popen(command, env=family.env, stdout=file, stderr=file)
    try:
        yield process, family
    finally:
        family.kill()
        process.wait(30)
        print(log.read_text())


def test_a_job_survives_a_kill_and_a_stop_and_matches_transformers(tiny, smollm, tmp_path):
    folder = tiny("llama", vocab_size=49_152, num_hidden_layers=2, **LONG_CONTEXT)
    folder = with_tokenizer(folder, smollm, tmp_path / "model")
    source, out, log, config = (tmp_path / name for name in ("in", "out", "log", "config"))
    plain = write_input(source)
    config.write_text(f"model: {folder}{CONFIG}")
    arguments = ["batch", source, out, "--config", config]

    def wait_for_records(process, count):
        def reached():
            assert process.poll() is None
            return out.read_bytes().count(b"\n") >= count

        wait_until(reached, 300)

    with started(arguments, log) as (process, _):
        wait_until(lambda: "left to do" in log.read_text())
        rival = run(*arguments)
        assert (rival.returncode, "another run is writing" in rival.stderr) == (1, True)
        wait_for_records(process, 15)
        process.kill()
    # As if the kill had come in the middle of a write.
    kept, _, last = out.read_bytes().rpartition(b"\n")[0].rpartition(b"\n")
    out.write_bytes(kept + b"\n" + last[: len(last) // 2])
    assert b'"slow"' not in kept  # The first line held up no other.

    with started(arguments, log) as (process, family):
        wait_for_records(process, kept.count(b"\n") + 10)
        process.terminate()
        assert process.wait(120) == 128 + signal.SIGTERM
        assert family.alive() == []
    assert 1 in records(out)  # It was open, and got to finish.
    assert len(records(out)) < len(plain)
    before = out.read_bytes()

    done = run(*arguments)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert before.startswith(kept) and out.read_bytes().startswith(before)
    logs = log.read_text() + done.stderr
    assert not any(text in logs for text in (SECRET, "Traceback", "too busy", "1:8000", "1:9000"))

    found = records(out)
    assert sorted(found) == [1, 2, *range(4, 9 + len(plain))]
    errors = {
        n: (r["error"]["line"], r["error"]["code"], r["response"] and r["response"]["status_code"])
        for n, r in found.items()
        if r["error"]
    }
    assert errors == {
        4: (4, "invalid_json_line", None),
        5: (5, "duplicate_custom_id", None),
        6: (6, "invalid_request_error", 400),
        7: (7, "model_not_found", 404),
    }

    answers = {r["custom_id"]: r["response"]["body"] for r in found.values() if not r["error"]}
    tokens = {name: [c["token_ids"] for c in body["choices"]] for name, body in answers.items()}
    for name, prompt in plain.items():
        assert tokens[name] == [reference.greedy(folder, prompt)]
    assert tokens["many"] == [reference.greedy(folder, p) for p in PROMPTS[:2] for _ in range(3)]
    assert len(tokens["slow"][0]) == SLOW_TOKENS
    assert tokens["slow"][0][: reference.NEW_TOKENS] == reference.greedy(folder, PROMPTS[0])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    expected = tokenizer.decode(reference.greedy(folder, prompt), skip_special_tokens=True)
    assert answers["chat"]["object"] == "chat.completion"
    assert answers["chat"]["choices"][0]["message"]["content"] == expected
