"""Sorts the modules of a vLLM model into those that our own blocks stand in for."""

import re
from typing import Literal

from torch import nn
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

Cut = Literal["columns", "rows", "whole", "vocabulary"]

_FORWARDS: dict[object, Cut] = {
    linear.ColumnParallelLinear.forward: "columns",
    linear.RowParallelLinear.forward: "rows",
    linear.ReplicatedLinear.forward: "whole",
}
_GATES = re.compile(r"\.(\w*gate|router)$")


def cut_of(name: str, module: nn.Module, vocab_size: int) -> Cut | None:
    """How its matrix is cut over devices. None leaves the module to torchax, weights and all.

    That is so for a layer with a `forward` of its own, and for routers, which are never quantized.
    """
    if isinstance(module, VocabParallelEmbedding):
        return "vocabulary" if module.num_embeddings == vocab_size else None
    cut = _FORWARDS.get(type(module).forward)
    if cut == "whole" and _GATES.search(name):
        return None
    return "whole" if cut and module.disable_tp else cut


def layer_of(name: str) -> int | None:
    """The first number in the path, which is how vLLM itself tells."""
    return next((int(part) for part in name.split(".") if part.isdigit()), None)
