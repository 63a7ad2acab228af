"""What we cannot run is refused from its config alone."""

import pytest
import transformers

from tests.support.checkpoints import edit_json
from tests.support.plans import plan
from workers.errors import CheckpointError
from workers.specs.architectures import ARCHITECTURES


@pytest.mark.parametrize(
    ("kind", "architecture", "changes", "message"),
    [
        ("mamba2", "Mamba2ForCausalLM", {}, "Mamba or other recurrent layers"),
        ("qwen3_next", "Qwen3NextForCausalLM", {}, "Mamba or other recurrent layers"),
        ("deepseek_v3", "DeepseekV3ForCausalLM", {}, r"latent attention \(MLA\)"),
        ("bloom", "BloomForCausalLM", {}, "ALiBi"),
        ("falcon", "FalconForCausalLM", {"alibi": True}, "ALiBi"),
        ("whisper", "WhisperForConditionalGeneration", {}, "an encoder and a decoder"),
        ("t5", "T5ForConditionalGeneration", {}, "an encoder and a decoder"),
        ("paligemma", "PaliGemmaForConditionalGeneration", {}, "images or other media"),
        ("llava", "LlavaForConditionalGeneration", {}, "images or other media"),
        ("llama4_text", "Llama4ForCausalLM", {}, "chunked_attention layers"),
        ("gpt_oss", "GptOssForCausalLM", {}, "attention with sinks"),
        ("bert", "BertModel", {}, "no head that generates text"),
        ("doge", "DogeForCausalLM", {}, "not one of the architectures that vLLM knows"),
        ("llama", "NoSuchForCausalLM", {"model_type": "no_such"}, "vLLM cannot load NoSuchFor"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.islower() else "",
)
def test_it_is_refused_by_name(tmp_path, kind, architecture, changes, message):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", architectures=[architecture], **changes)
    with pytest.raises(CheckpointError, match=message) as refusal:
        plan(
            tmp_path,
            load_format="dummy",
            model_impl="vllm" if architecture in ARCHITECTURES else "auto",
        )
    assert architecture in str(refusal.value)
