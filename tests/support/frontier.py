"""Tiny models in the forms in which the large ones are published: with MTP layers and towers."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file

from tests.support.checkpoints import edit_tensors, perturb, tiny_config

_RENAMED = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}


class Mtp:
    """transformers' MTP layer for a tiny model, and a checkpoint that holds both."""

    def __init__(self, folder, destination):
        self.folder = shutil.copytree(folder, destination)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, experts_implementation="eager"
        ).eval()
        config, decoder = self._model.config, self._model.model
        # The last layer has experts and attention.
        like = decoder.layers[-1]
        if types := getattr(config, "indexer_types", None):
            config.indexer_types = ["full"] * len(types)
        torch.manual_seed(1)
        self._layer = transformers.modeling_layers.MtpLayer(
            config, type(like), type(decoder.norm), config.num_hidden_layers - 1
        ).eval()
        with torch.no_grad():
            for tensor in self._layer.parameters():
                if tensor.ndim > 1:
                    tensor.normal_(0, 0.15)
        perturb(self._layer)
        edit_tensors(self.folder / "model.safetensors", lambda own: own.update(self._tensors()))

    def _tensors(self):
        config = self._model.config
        is_qwen, number = config.model_type.startswith("qwen"), config.num_hidden_layers
        layer = "mtp.layers.0." if is_qwen else f"model.layers.{number}."
        for name, tensor in self._layer.state_dict().items():
            module, _, rest = name.partition(".")
            if module == "mtp_block":
                yield layer + rest, tensor.clone()
            elif is_qwen:
                yield f"mtp.{_RENAMED.get(module, 'norm')}.{rest}", tensor.clone()
            else:
                yield layer + name.replace("post_norm", "shared_head.norm"), tensor.clone()
        for copy in () if is_qwen else ("embed_tokens", "shared_head.head"):
            yield f"{layer}{copy}.weight", self._model.lm_head.weight.detach().clone()

    @torch.no_grad()
    def drafts(self, tokens, count):
        """What it expects after these tokens. Each further one is made from its own output."""
        decoder, tokens = self._model.model, list(tokens)
        hidden = decoder(torch.tensor([tokens[:-1]])).last_hidden_state
        for _ in range(count):
            embedded = decoder.embed_tokens(torch.tensor([tokens[1:]]))
            positions = torch.arange(1, len(tokens))[None]
            is_multimodal = self._model.config.model_type.startswith("qwen3_5")
            mask = torch.full((len(tokens) - 1,) * 2, torch.finfo().min).triu(1)[None, None]
            if hasattr(self._model.config, "index_topk"):  # Its mask is a running count of tokens.
                mask = torch.arange(len(tokens))[None]
            turns = decoder.rotary_emb(
                hidden, positions.expand(3, 1, -1) if is_multimodal else positions
            )
            output = self._run(embedded, hidden, turns, mask, positions)
            tokens.append(int(self._model.lm_head(output[0, -1]).argmax()))
            hidden = torch.cat([hidden, output[:, -1:]], dim=1)
        return tokens[-count:]

    def _run(self, *arguments):
        # GLM-5's layer gives its choices too.
        hook = self._layer.mtp_block.register_forward_hook(
            lambda _, __, output: output[0] if isinstance(output, tuple) else output
        )
        with hook:
            return self._layer(*arguments, cache=None)


_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_VISION |= {"out_hidden_size": 72, "num_position_embeddings": 4}
_GEMMA_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
_GEMMA_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 4}


def write_wrapper(folder, name, **changes):
    """A checkpoint with a vision tower, around the tiny text model of that name."""
    torch.manual_seed(0)
    text = tiny_config(name, **changes)
    config = transformers.AutoConfig.for_model(
        name.removesuffix("_text"),
        text_config=text,
        vision_config=_GEMMA_VISION if name.startswith("gemma") else _QWEN_VISION,
        tie_word_embeddings=text.tie_word_embeddings,
    )
    perturb(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    assert any("vis" in tensor for tensor in load_file(folder / "model.safetensors"))
    return folder


def write_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
