from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import LLAMA
from workers.specs.architectures import translate_config
from workers.specs.backends import PLAIN, TPU
from workers.specs.layout import Layout
from workers.specs.mixers import AttentionSpec
from workers.specs.tensors import Sharding

CONFIG = translate_config(LLAMA)


@given(st.integers(1, 12), st.integers(1, 9), st.integers(1, 32), st.sampled_from([PLAIN, TPU]))
def test_each_query_head_is_on_one_device_beside_its_kv_head(kv_heads, group, width, backend):
    spec = replace(CONFIG.layers[0].mixer, num_heads=kv_heads * group, num_kv_heads=kv_heads)
    sharding, placed = Sharding("float32", width, backend), []
    heads = spec.paged_heads(sharding)
    for device in range(width):
        queries, kv = (
            range(share.start // spec.head_dim, share.stop // spec.head_dim)
            for share in (sharding.share(spec.queries, device), sharding.share(spec.keys, device))
        )
        assert len(queries) <= heads.query_heads
        for local, head in enumerate(queries):
            assert kv[local // (heads.query_heads // heads.kv_heads)] == head // group
        placed += queries
    assert placed == list(range(spec.num_heads))


@given(st.lists(st.sampled_from([None, 8]), min_size=2, max_size=20))
def test_layer_groups_spell_out_the_stage(windows):
    layers = tuple(CONFIG.with_blocks(AttentionSpec, window=w).layers[0] for w in windows)
    layout = Layout(replace(CONFIG, layers=layers), "float32", 1, TPU)
    groups = layout.layer_groups(range(1, len(windows)))
    spelled = [w for g in groups for w in windows[g.first : g.first + g.period] * g.repeats]
    assert spelled == windows[1:]
