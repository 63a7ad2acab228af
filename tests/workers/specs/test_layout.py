from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import LLAMA
from workers.specs.architectures import translate_config
from workers.specs.layout import Layout
from workers.specs.tensors import Axis

CONFIG = translate_config(LLAMA)


@given(st.integers(1, 12), st.integers(1, 9), st.integers(1, 32), st.sampled_from(["plain", "tpu"]))
def test_each_query_head_is_on_one_device_beside_its_kv_head(kv_heads, group, width, style):
    config = replace(CONFIG, num_heads=kv_heads * group, num_kv_heads=kv_heads)
    layout, placed = Layout(config, "float32", width, style), []
    for device in range(width):
        queries, kv = (
            range(share.start // config.head_dim, share.stop // config.head_dim)
            for share in (layout.share(Axis.QUERY, device), layout.share(Axis.KV, device))
        )
        assert len(queries) <= layout.query_heads
        for local, head in enumerate(queries):
            assert kv[local // (layout.query_heads // layout.kv_heads)] == head // group
        placed += queries
    assert placed == list(range(config.num_heads))


@given(st.lists(st.sampled_from([None, 8]), min_size=2, max_size=20))
def test_layer_groups_spell_out_the_stage(windows):
    layout = Layout(replace(CONFIG, windows=tuple(windows)), "float32", 1, "tpu")
    groups = layout.layer_groups(range(1, len(windows)))
    spelled = [w for g in groups for w in windows[g.first : g.first + g.period] * g.repeats]
    assert spelled == windows[1:]
