"""What follows from a plan: the bytes that each host reads, and how fast it could be at best."""

import math
from dataclasses import dataclass

from orchestrator.planning.planner import Plan
from orchestrator.planning.tpus import Generation
from orchestrator.settings import Settings
from workers.checkpoint.headers import STORED_DTYPES, StoredTensor
from workers.messages import StagePlan
from workers.specs.weights import Tensor, stage_parameters, stage_tensors


def bytes_read(stage: StagePlan, rank: int, host_devices: int) -> int:
    """With dummy weights, what a checkpoint in the plan's dtype would cost."""
    layout, total = stage.layout, 0
    first, last = rank * host_devices, (rank + 1) * host_devices - 1
    for tensor in stage_tensors(layout.config, stage.layers):
        spans = (layout.share(a, last).stop - layout.share(a, first).start for a in tensor.axes)
        total += math.prod(spans) * _item_bytes(stage, tensor)
    return total


def bytes_of_files(stage: StagePlan) -> int:
    """The size of the files that hold the stage's tensors: what each host downloads of them."""
    tensors = stage_tensors(stage.layout.config, stage.layers)
    if stage.checkpoint is None:
        return sum(math.prod(t.shape(stage.layout.config)) * _item_bytes(stage, t) for t in tensors)
    stored = stage.checkpoint.tensors
    ends = dict.fromkeys((stored[tensor.name].file for tensor in tensors), 0)
    for each in stored.values():
        if each.file in ends:
            ends[each.file] = max(ends[each.file], _end(each))
    return sum(ends.values())


def _end(tensor: StoredTensor) -> int:
    return tensor.offset + math.prod(tensor.shape) * STORED_DTYPES[tensor.dtype].itemsize


def _item_bytes(stage: StagePlan, tensor: Tensor) -> int:
    if stage.checkpoint is None:
        return stage.layout.item_bytes
    return STORED_DTYPES[stage.checkpoint.tensors[tensor.name].dtype].itemsize


@dataclass(frozen=True)
class ThroughputBound:
    """Tokens a second, if nothing took time but reading the weights and multiplying by them."""

    one_stream: float
    all_streams: float
    prefill: float


def throughput_bound(plan: Plan, settings: Settings, generation: Generation) -> ThroughputBound:
    bandwidth = generation.chip_bytes_per_s / generation.devices_per_chip
    flops = generation.chip_flops / generation.devices_per_chip

    def seconds(stage: StagePlan, tokens: int, with_head: bool = True) -> float:
        layout = stage.layout
        size = sum(
            layout.local_array(parameter).nbytes
            for parameter in stage_parameters(layout.config, stage.layers)
            if parameter.layer is not None
        )
        if with_head and stage.is_last:
            size += layout.weight_bytes(range(stage.layers.stop, stage.layers.stop))
        return max(size / bandwidth, 2 * tokens * size / layout.item_bytes / flops)

    limits, replicas = plan.stages[0].limits, settings.data_parallel_size
    decodes = math.ceil(limits.max_num_seqs / settings.decode_groups)
    chunk = limits.max_num_batched_tokens
    return ThroughputBound(
        one_stream=1 / sum(seconds(stage, 1) for stage in plan.stages),
        all_streams=replicas * decodes / max(seconds(stage, decodes) for stage in plan.stages),
        prefill=replicas * chunk / max(seconds(stage, chunk, False) for stage in plan.stages),
    )
