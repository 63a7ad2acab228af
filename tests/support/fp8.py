"""Writes fp8 checkpoints with torch, each beside a float32 one that has the same values."""

import shutil

import torch

from tests.support.checkpoints import edit_json, edit_tensors


def _compressed(strategy, **more):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, **more}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*gate$"],
    }


# The quantization_config, the name of the scales, and the rows and columns that share one.
FORMATS = {
    "blocks": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        "weight_scale_inv",
        (128, 128),
    ),
    "channels": (_compressed("channel"), "weight_scale", (1, None)),
    "small blocks": (_compressed("block", block_structure=[16, 16]), "weight_scale", (16, 16)),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "weight_scale", (1, None)),
    "tensors": ({"quant_method": "fp8"}, "weight_scale", (None, None)),
}


def is_projection(name):
    return name.startswith("model.layers.") and name.endswith(
        ("_proj.weight", "w1.weight", "w2.weight", "w3.weight")
    )


def in_fp8(name):
    """The matrices that the published checkpoints hold in fp8."""
    wide = ("gate.weight", "router.proj.weight", "weights_proj.weight", "_a.weight", "_b.weight")
    narrow = ("proj.weight", "mqa.weight", "qkv.weight", "qkvz.weight", "_z.weight", "wk.weight")
    narrow += ("w1.weight", "w2.weight", "w3.weight")
    return name.endswith("wq_b.weight") or (name.endswith(narrow) and not name.endswith(wide))


def to_fp8(weight, block):
    """The fp8 values, their scales, and what the two stand for."""
    rows, columns = (each or size for each, size in zip(block, weight.shape, strict=True))
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    # Uneven, so that a neighbour's scale gives a wrong result.
    scales = peaks / 448 * (1 + torch.rand(peaks.shape, generator=torch.manual_seed(0)))
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    spread = spread[: weight.shape[0], : weight.shape[1]]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


def write_fp8(folder, destination, kind, chosen=is_projection):
    """Returns the fp8 checkpoint's folder, and its float32 twin's."""
    config, scale_name, block = FORMATS[kind]
    narrow, wide = (shutil.copytree(folder, destination / name) for name in ("fp8", "wide"))
    restored = {}

    def quantize(tensors):
        for name in filter(chosen, list(tensors)):
            tensors[name], scales, restored[name] = to_fp8(tensors[name], block)
            module = name.removesuffix("weight")
            tensors[module + scale_name] = scales.squeeze() if kind == "tensors" else scales
            if kind == "tensors":
                tensors[module + "input_scale"] = torch.tensor(0.5)

    edit_tensors(narrow / "model.safetensors", quantize)
    edit_tensors(wide / "model.safetensors", lambda tensors: tensors.update(restored))
    edit_json(narrow / "config.json", quantization_config=config)
    return narrow, wide
