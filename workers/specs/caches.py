"""What a stage keeps of its requests on each device: pages, and for recurrent layers slots."""

from workers.specs.hybrid_weights import attention_heads
from workers.specs.layout import Layout, LocalArray
from workers.specs.quantization import FP8
from workers.specs.tables import table_rows

Caches = dict[str, LocalArray]


def paged_caches(layout: Layout, layers: range, pages: int, page_size: int) -> Caches:
    """Each is one flat array, with one layer's pages after another's."""
    if (hybrid := layout.config.hybrid) is None:
        return {"pool": layout.kv_pool(pages * len(layers), page_size)}
    tokens = sum(not hybrid.recurrent[layer] for layer in layers) * pages * page_size
    width, indexer = 2 * layout.size(attention_heads(layout.config)[1]), hybrid.indexer
    index = (tokens // indexer.ratio, indexer.head_dim)
    caches = {
        "kv": LocalArray((tokens, width), _held_as(layout, layout.kv_item), 1),
        "index": LocalArray(index, _held_as(layout, layout.dtype), None),
    }
    return caches if tokens else {}


def state_caches(layout: Layout, layers: range, slots: int) -> Caches:
    """Likewise, by layer and slot. A tail has the last few inputs of a convolution, in a ring."""
    if (hybrid := layout.config.hybrid) is None:
        return {}
    net, indexer = hybrid.delta_net, hybrid.indexer
    recurrent = sum(hybrid.recurrent[layer] for layer in layers)

    def tail(count: int, length: int, width: int, axis: int | None = None) -> LocalArray:
        return LocalArray((count * slots * max(length, 1), width), "float32", axis)

    state = (recurrent * slots, layout.heads(net.values), net.keys.each, net.values.each)
    caches = {
        "delta": LocalArray(state, "float32", 1),
        "delta_tail": tail(recurrent, net.taps - 1, sum(map(layout.size, net.qkv)), 1),
        "index_tail": tail(len(layers) - recurrent, indexer.ratio - 1, indexer.head_dim),
    }
    if tables := hybrid.tables:
        count, length = len(table_rows(layout.config, layers)), (tables.taps - 1) * tables.order
        caches["table_tail"] = tail(count, length, hybrid.streams * layout.config.hidden_size)
    return {name: array for name, array in caches.items() if array.nbytes}


def total_bytes(arrays: dict[str, LocalArray]) -> int:
    return sum(array.nbytes for array in arrays.values())


def _held_as(layout: Layout, dtype: str) -> str:
    # XLA's CPU back end widens a whole narrow array to update a part; not so integers.
    integers = {"bfloat16": "uint16", FP8: "uint8"}
    return dtype if layout.style == "tpu" else integers.get(dtype, dtype)
