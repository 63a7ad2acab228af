"""LoRA adapters written by PEFT, and what PEFT computes with them."""

import warnings
from functools import cache

import peft
import torch
from transformers import AutoModelForCausalLM

from orchestrator.scheduling.request import Request
from tests.support.reference import NEW_TOKENS, prompts
from workers.messages.steps import Sampling

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
KINDS = {
    "everything": {"r": 16, "target_modules": [*ATTENTION, *MLP, "embed_tokens", "lm_head"]},
    "patterned": {
        "r": 4,
        "lora_alpha": 6,
        "target_modules": ATTENTION + MLP,
        "rank_pattern": {"k_proj": 7, r"layers\.2\.mlp\.down_proj": 1},
        "alpha_pattern": {r"1\.self_attn\.[qv]_proj": 13, "proj": 99},  # The last matches nothing.
    },
    "stabilized": {
        "r": 9,
        "lora_alpha": 2,
        "use_rslora": True,
        "target_modules": ["v_proj", "up_proj"],
        "layers_to_transform": [0, 3],
    },
}


def _base(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def write_adapter(folder, base, seed=0, spread=0.12, vocab_size=None, **config):
    """Both factors are random. PEFT would start one at zero, and so change nothing."""
    torch.manual_seed(seed)
    model = _base(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **config))
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.normal_(0, spread)
        model.save_pretrained(folder, save_embedding_layers=bool(vocab_size) or _has_table(config))
    return folder


def _has_table(config):
    return bool({"embed_tokens", "lm_head"} & set(config.get("target_modules", ())))


@cache
def _adapted(base, adapter):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return peft.PeftModel.from_pretrained(_base(base), adapter, torch_device="cpu").eval()


@cache
@torch.no_grad()
def _greedy(base, adapter, prompt, count):
    model = _adapted(base, adapter) if adapter else _base(base)
    tokens, logprobs = list(prompt), []
    for _ in range(count):
        best = model(input_ids=torch.tensor([tokens])).logits[0, -1].log_softmax(-1).max(-1)
        tokens.append(int(best.indices))
        logprobs.append(float(best.values))
    return tokens[len(prompt) :], logprobs


def greedy(base, adapter, prompt, count=NEW_TOKENS):
    """The tokens and their log-probabilities. Without an adapter, those of the base model."""
    return _greedy(base, adapter, tuple(prompt), count)


def assert_batch_matches(pipeline, folders):
    """Runs the base model and all these adapters together, on a `LocalPipeline`."""
    adapters = {None: None} | {folder: pipeline.adapter(folder) for folder in folders}
    cases = [(folder, prompt) for prompt in prompts((5, 21)) for folder in adapters]
    answers = pipeline.run(
        [Request(p, Sampling(logprobs=0), NEW_TOKENS, adapter=adapters[f]) for f, p in cases]
    )
    for (folder, prompt), answer in zip(cases, answers, strict=True):
        tokens, logprobs = greedy(pipeline.folder, folder, prompt)
        assert answer.token_ids == tokens, folder
        found = torch.tensor([each.logprob for each in answer.logprobs])
        torch.testing.assert_close(found, torch.tensor(logprobs), atol=1e-3, rtol=0)
    assert len({answer.logprobs[-1].logprob for answer in answers}) == len(cases)
    return answers
