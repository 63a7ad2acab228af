"""Builds vLLM's models without its engine, its processes or their weights.

What we need of vLLM for that is private to it, which is why its version is pinned.
"""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import vllm.ir
from torch.overrides import TorchFunctionMode
from vllm import config as vllm_config
from vllm.config import CacheConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.v1.attention.backend import AttentionBackend

# It would inspect each model class in a new process, which takes seconds and lacks our platform.
registry._run_in_subprocess = lambda function: function()
# The router for CPUs is the one that is written in plain torch.
router_factory.current_platform = SimpleNamespace(is_cpu=lambda: True)

_LARGE = 1 << 20  # Elements.


class AttentionOptions:
    """Stands where vLLM puts a back end's kernel, and notes what the model asks of it."""

    supports_quant_query_input = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Any,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **others: Any,
    ) -> None:
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = scale
        self.cap = logits_soft_cap or None
        self.alibi = alibi_slopes is not None
        self.others = [name for name, value in others.items() if value is not None]


class OurAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return AttentionOptions


@dataclass(frozen=True)
class _Group:
    """Stands in for a group of processes. vLLM sees one device, and JAX does the sharding."""

    rank_in_group: int = 0
    world_size: int = 1

    @property
    def is_first_rank(self) -> bool:
        return self.rank_in_group == 0

    @property
    def is_last_rank(self) -> bool:
        return self.rank_in_group == self.world_size - 1

    @property
    def rank(self) -> int:
        return self.rank_in_group

    @property
    def device_group(self) -> Any:
        return SimpleNamespace(size=lambda: self.world_size, rank=lambda: self.rank_in_group)


class _WithoutWeights(TorchFunctionMode):
    """Gives no memory to large empty tensors, which are weights. Rotary tables still get theirs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.empty_like):
            blank = func(*args, **kwargs | {"device": "meta"})
            if blank.numel() >= _LARGE:
                return blank
        return func(*args, **kwargs)


def read_config(raw: Mapping[str, Any]) -> ModelConfig:
    """vLLM's config, in float32 like our own activations. The matrices are ours to hold."""
    folder = tempfile.mkdtemp(dir=_scratch().name)
    (Path(folder) / "config.json").write_text(json.dumps(raw))
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    # Beyond the trained length, this kind changes its frequencies in mid-sequence.
    dynamic = "dynamic" in (rope.get("rope_type"), rope.get("type"))
    limit = {"max_model_len": raw["max_position_embeddings"]} if dynamic else {}
    return ModelConfig(
        folder, dtype="float32", enforce_eager=True, skip_tokenizer_init=True, **limit
    )


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """A folder that lasts as long as the process: vLLM asks the hub for a model that is gone."""
    return tempfile.TemporaryDirectory(prefix="sliceway-")


class Built:
    """vLLM's model of some layers, with the state that vLLM expects around it."""

    def __init__(self, described: ModelConfig, layers: range | None = None) -> None:
        total = described.get_total_num_hidden_layers()
        layers = layers or range(total)
        self._cuts = [n for n in (layers.start, len(layers), total - layers.stop) if n]
        self._stages = _Group(int(layers.start > 0), len(self._cuts))
        # Models that have one window for all layers take it from here, and silently do without.
        kinds = set(getattr(described.hf_text_config, "layer_types", None) or ())
        window = described.get_sliding_window() if kinds <= {"sliding_attention"} else None
        self._config = VllmConfig(
            model_config=described,
            cache_config=CacheConfig(sliding_window=window),
            device_config=vllm_config.DeviceConfig("cpu"),
            compilation_config=vllm_config.CompilationConfig(mode=0, custom_ops=["none"]),
        )
        rotary_embedding._ROPE_DICT.clear()  # Or models would share modules that we bind arrays to.
        with self._current(), _WithoutWeights():
            self.model = initialize_model(self._config).eval()

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            self._current(),
            set_forward_context(None, self._config),
            vllm.ir.enable_torch_wrap(False),
            torch.no_grad(),
        ):
            yield

    @contextmanager
    def _current(self) -> Iterator[None]:
        for name in ("_TP", "_DP", "_EP", "_PCP", "_DCP", "_WORLD"):
            setattr(parallel_state, name, _Group())
        parallel_state._PP = self._stages
        os.environ["VLLM_PP_LAYER_PARTITION"] = ",".join(map(str, self._cuts))
        with set_current_vllm_config(self._config):
            yield
