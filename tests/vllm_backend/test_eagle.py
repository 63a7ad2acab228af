"""Our EAGLE-3 head against vLLM's class, fed with transformers' hidden states."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import linear
from vllm.model_executor.models.llama_eagle3 import Eagle3LlamaForCausalLM

from orchestrator.scheduling.request import Request
from tests.support import reference
from tests.support.eagle import write_eagle
from tests.support.local import LocalPipeline
from tests.support.spec_decode import speculating
from workers.messages.steps import Sampling
from workers.vllm_backend import internals

GUESSES = 3
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
WINDOW = {"sliding_window": 9, "layer_types": ["sliding_attention"]}


class _Unset(SimpleNamespace):
    def __getattr__(self, name):
        return None


class TheirHead:
    """It has no cache: each draft token runs the whole sequence again."""

    def __init__(self, target, folder, taps):
        raw = json.loads((folder / "config.json").read_text())
        if layer := raw.pop("transformer_layer_config", None):
            raw = {"norm_before_residual": True, **raw, **layer}
        self.target = transformers.AutoModelForCausalLM.from_pretrained(target)
        self.taps = taps
        tensors = load_file(folder / "model.safetensors")
        if raw.pop("model_type") == "qwen2":  # To vLLM, Llama's layer with a bias of zero more.
            raw["attention_bias"] = True
            tensors["midlayer.self_attn.o_proj.bias"] = torch.zeros(raw["hidden_size"])
        self.built = internals.Built(
            internals.read_config(json.loads((target / "config.json").read_text()))
        )
        config = self.built._config
        draft = SimpleNamespace(hf_config=transformers.LlamaConfig(**raw), quantization=None)
        config.speculative_config = _Unset(draft_model_config=draft)
        tensors.setdefault("embed_tokens.weight", self.target.get_input_embeddings().weight.data)
        with self.built.running():
            self.model = Eagle3LlamaForCausalLM(vllm_config=config)
            self.model.load_weights(tensors.items())
        attention = self.model.model.layers[0].self_attn

        def attend(*qkv):
            q, k, v = (x.view(len(x), -1, attention.head_dim).transpose(0, 1) for x in qkv)
            seen = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).tril()
            if window := attention.attn.sliding_window:
                seen = seen.triu(1 - window)
            mixed = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, seen, scale=attention.scaling, enable_gqa=True
            )
            return mixed.transpose(0, 1).flatten(1)

        attention.attn.forward = attend
        for module in self.model.modules():
            if (method := getattr(module, "quant_method", None)) and hasattr(module, "weight"):
                method.apply = lambda layer, x, bias=None: linear(x, layer.weight, bias)

    def logits(self, known, draft_ids):
        """For each of `draft_ids`, over the target's vocabulary."""
        with self.built.running():
            states = self.target(
                torch.tensor([known[:-1]]), output_hidden_states=True
            ).hidden_states
            hidden = self.model.combine_hidden_states(
                torch.hstack([states[n][0] for n in self.taps])
            )
            for count in range(len(draft_ids)):
                ids = torch.tensor([*known[1:], *draft_ids[:count]])
                final, carried = self.model.forward(ids, torch.arange(len(ids)), hidden.clone())
                hidden = torch.vstack([hidden, carried[-1:]])
                yield self.model.compute_logits(final[-1:])[0].numpy()


def watch_draft(pipeline):
    """Lists that fill with the draft's rows of logits, and with the last stage's outcomes."""
    last, logits, outcomes = pipeline.runners[-1], [], []
    programs, launch = last._proposer.runner._compiled, last.launch
    for key, head in programs.items():
        if key[0] == "head":
            programs[key] = lambda *given, head=head: logits.append(head(*given)) or logits[-1]

    def watched(*given):
        started = launch(*given)
        outcomes.extend(started.collect())
        return started

    last.launch = watched
    return logits, outcomes


@pytest.mark.parametrize(
    ("name", "stages", "width", "form", "taps", "flags"),
    [
        ("llama", 1, 1, {"draft_vocab": 120}, (2, 4, 5), {}),
        ("llama", 3, 2, {"draft_vocab": 120, LAYER_IDS: [0, 3, 6]}, (0, 3, 6), {}),
        (
            "qwen3",
            2,
            1,
            {"speculators": True, "embedding": True, "norm_before_fc": True, "norm_output": True},
            (2, 4, 5),
            {"platform": "tpu", "kernels": "jax"},  # The taps lie within a scan.
        ),
        ("llama", 1, 1, {"speculators": True, "of_its_layer": WINDOW}, (2, 4, 5), {}),
        (
            "llama",
            1,
            1,
            {"model_type": "qwen2", "qkv_bias": True, "eagle_config": {LAYER_IDS: [1, 2, 6]}},
            (2, 3, 7),
            {},
        ),
    ],
    ids=["published", "taps on three stages", "speculators", "window", "qwen2 from SpecForge"],
)
def test_the_heads_logits_match(tiny, tmp_path, name, stages, width, form, taps, flags):
    target = tiny(name, num_hidden_layers=8, tie_word_embeddings=stages == 1)
    folder = write_eagle(tmp_path, target, **form)
    pipeline = LocalPipeline(target, stages, width, **speculating(folder), **flags)
    logits, outcomes = watch_draft(pipeline)
    (known,) = reference.prompts([27])  # Two chunks.
    # So hot that the head is often right, and goes on from the middle of its draft tokens.
    (answer,) = pipeline.run([Request(known, Sampling(30.0, seed=1), 30)])
    accepted = [len(outcome.token_ids) - 1 for outcome in outcomes]
    assert any(0 < count < GUESSES for count in accepted)
    assert [token for outcome in outcomes for token in outcome.token_ids][:30] == answer.token_ids

    theirs, ours = TheirHead(target, folder, taps), iter(logits)
    for outcome in outcomes:
        known = known + outcome.token_ids
        for expected in theirs.logits(known, outcome.drafted):
            held = expected[np.isfinite(expected)]
            np.testing.assert_allclose(next(ours)[0], held, atol=1e-3, rtol=0)
    assert next(ours, None) is None
    assert len(logits) > 5 * GUESSES
    drafted = {token for outcome in outcomes for token in outcome.drafted}
    assert np.isfinite(expected[list(drafted)]).all()
