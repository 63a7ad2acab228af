import numpy as np
import pytest
import torch
from safetensors import safe_open

from tests.support.checkpoints import copy_of, edit_tensors
from workers.checkpoint.index import list_tensors
from workers.checkpoint.reader import FileReader, Read, Region
from workers.checkpoint.sources import Folder, ignore_progress
from workers.errors import CheckpointError

NAME = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "region", [(0, 72, 0, 101), (5, 9, 0, 101), (3, 70, 50, 77), (0, 72, 9, 9)]
)
def test_a_region_is_what_safetensors_reads_and_costs_only_its_bytes(tiny, stored, region):
    source, region = Folder(tiny("llama", stored=stored)), Region(*region)
    reader = FileReader(source, ignore_progress)
    (found,) = reader.stream([Read(NAME, list_tensors(source)[NAME], region)])
    with safe_open(source.path / "model.safetensors", "pt") as file:
        expected = file.get_tensor(NAME)[region.top : region.bottom, region.left : region.right]
    np.testing.assert_array_equal(found.astype(np.float32), expected.float())
    assert reader.bytes_read == expected.nbytes


def test_a_file_that_changes_after_planning_is_noticed(tiny, tmp_path):
    source = Folder(copy_of(tiny("llama"), tmp_path))
    path = source.path / "model.safetensors"
    reads = [Read(NAME, list_tensors(source)[NAME], Region(0, 72, 0, 101))] * 2
    begun = FileReader(source, ignore_progress).stream(reads)
    next(begun)
    edit_tensors(path, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(CheckpointError, match="differs from the controller's copy"):
        next(FileReader(source, ignore_progress).stream(reads))
    path.write_bytes(b"")
    with pytest.raises(CheckpointError, match=f"cannot read {NAME} .* cut short"):
        next(begun)
