"""lm-eval gets the same scores through the HTTP API as from transformers."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.checkpoints import SMOLLM

QUESTIONS = [
    ("The capital of France is", ["Paris", "Madrid", "a kind of cheese"]),
    ("Water freezes at", ["zero degrees Celsius", "noon", "100 degrees"]),
    ("A week has", ["seven days", "twelve days", "four legs"]),
    ("Bees make", ["honey", "glass", "laws and treaties"]),
    ("1, 2, 3, 4,", ["5, 6", "9, 9", "two"]),
    ("Die Hauptstadt Österreichs heißt", ["Wien", "Zürich", "🦜"]),
    ("The square root of 1369 is", ["37", "13", "36"]),
    ("The opposite of cold is", ["hot", "cold", "blue"]),
]


def evaluate(folder, model, arguments):
    command = [sys.executable, "-m", "lm_eval", "--model", model, "--model_args", arguments]
    command += ["--tasks", "facts", "--include_path", folder, "--device", "cpu"]
    command += ["--batch_size", "4", "--log_samples", "--output_path", folder / model]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "no_proxy": "127.0.0.1"}
    env = os.environ | offline | {"HF_DATASETS_CACHE": str(folder / "cache")}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400, cwd=folder)
    assert done.returncode == 0, done.stderr[-3000:]
    (results,), (samples,) = ((folder / model).rglob(f"{n}_*") for n in ("results", "samples"))
    lines = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda s: s["doc_id"])
    answers = [answer for line in lines for answer in line["filtered_resps"]]
    scores = json.loads(results.read_text())["results"]["facts"]
    return scores, [float(a[0]) for a in answers], [str(a[1]) for a in answers]


@pytest.mark.slow
def test_local_completions_scores_as_the_transformers_back_end_does(server, smollm, tmp_path):
    rows = [{"question": q, "choices": choices, "right": 0} for q, choices in QUESTIONS]
    (tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "facts.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "facts.yaml").write_text(json.dumps(task))

    expected = evaluate(tmp_path, "hf", f"pretrained={smollm},dtype=float32")
    where = f"model={SMOLLM},tokenizer={smollm},base_url={server.url}/v1/completions"
    scores, likelihoods, greedy = evaluate(tmp_path, "local-completions", where)
    print(scores, max(abs(a - b) for a, b in zip(likelihoods, expected[1], strict=True)))
    assert scores == expected[0]
    assert likelihoods == pytest.approx(expected[1], abs=1e-3)
    assert greedy == expected[2]
    assert (len(likelihoods), set(greedy)) == (24, {"True", "False"})
