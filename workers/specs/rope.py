"""Rotary frequencies, from either spelling of the config and with each kind of scaling."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from workers.errors import CheckpointError

_Positive = Annotated[float, msgspec.Meta(gt=0)]
_Frequencies = NDArray[np.float64]


@dataclass(frozen=True)
class Rope:
    """A rotary embedding."""

    frequencies: tuple[float, ...]  # Radians per position, one for each pair of a head's features.
    amplitude: float = 1.0
    max_positions: int = 0  # How far it reaches.
    score_gain: float = 1.0  # What latent attention multiplies its scores by, under YaRN.


class _Parameters(msgspec.Struct):
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]
    original_max_position_embeddings: _Positive
    partial_rotary_factor: float = 1.0
    factor: _Positive | None = None
    low_freq_factor: _Positive | None = None
    high_freq_factor: _Positive | None = None
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: _Positive | None = None
    beta_slow: _Positive | None = None
    truncate: bool = True

    def need(self, name: str) -> float:
        value: float | None = getattr(self, name)
        if value is None:
            raise CheckpointError(f"config.json: this kind of rope scaling needs {name}")
        return value


def read_rope(
    raw: Mapping[str, Any], head_dim: int, max_positions: int, partial: bool = False
) -> Rope:
    """A config's rotary embedding. With `partial`, it may turn only some of the features."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise CheckpointError(f"config.json: unsupported rope parameters {given!r}")
    kind = given.get("rope_type") or given.get("type") or "default"
    kind = str(kind).strip().lower()
    if kind not in _SCALINGS:
        raise CheckpointError(
            f"config.json: rope scaling {kind!r} is not supported; "
            f"the supported kinds are {', '.join(_SCALINGS)}"
        )
    inherited = {
        "rope_theta": raw.get("rope_theta") or 10_000.0,
        "partial_rotary_factor": raw.get("partial_rotary_factor") or 1.0,
        "original_max_position_embeddings": max_positions,
    }
    parameters = msgspec.convert(inherited | given, _Parameters, strict=False)
    newer = raw.get("rope_parameters")
    theta = newer.get("rope_theta") if isinstance(newer, dict) else None
    if theta is not None and msgspec.convert(theta, float, strict=False) != parameters.rope_theta:
        raise CheckpointError(
            f"config.json: rope_scaling would replace rope_parameters and lose its rope_theta of "
            f"{theta}. Put the scaling into rope_parameters instead."
        )
    share = parameters.partial_rotary_factor
    if kind != "proportional":
        head_dim = int(head_dim * share)
    if share != 1 and not (partial and 0 < share < 1 and head_dim > 0 == head_dim % 2):
        raise CheckpointError(f"config.json: partial_rotary_factor {share} is not supported")
    if kind == "yarn":
        trained = parameters.original_max_position_embeddings
        parameters.factor = parameters.factor or max_positions / trained
        # Qwen's recipe for long contexts adds yarn and leaves max_position_embeddings as it was.
        max_positions = max(max_positions, int(trained * parameters.factor))

    unscaled = parameters.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)
    frequencies, amplitude = _SCALINGS[kind](unscaled, parameters)
    gain = _gain(parameters, parameters.mscale_all_dim or 0) ** 2 if kind != "default" else 1.0
    return Rope(tuple(frequencies.tolist()), amplitude, max_positions, gain)


def _gain(p: _Parameters, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(p.factor or 1, 1))


def _proportional(frequencies: _Frequencies, p: _Parameters) -> tuple[_Frequencies, float]:
    """The pairs and exponents of the whole head, of which only the fastest turn."""
    turns = np.arange(len(frequencies)) < int(p.partial_rotary_factor * len(frequencies))
    return frequencies * turns / (p.factor or 1), 1.0


def _blend(frequencies: _Frequencies, factor: float, slowed: _Frequencies) -> _Frequencies:
    """Divides each frequency by `factor` to the degree, from 0 to 1, that `slowed` gives."""
    share = np.clip(slowed, 0, 1)
    return frequencies * (1 - share + share / factor)


def _llama3(frequencies: _Frequencies, p: _Parameters) -> tuple[_Frequencies, float]:
    low, high = p.need("low_freq_factor"), p.need("high_freq_factor")
    turns = frequencies * p.original_max_position_embeddings / math.tau
    return _blend(frequencies, p.need("factor"), (high - turns) / max(high - low, 1e-9)), 1.0


def _yarn(frequencies: _Frequencies, p: _Parameters) -> tuple[_Frequencies, float]:
    factor, pairs = p.need("factor"), len(frequencies)

    def pair_that_turns(times: float) -> float:
        """The fractional index of the pair that turns so often over the trained length."""
        return pairs * math.log(p.original_max_position_embeddings / times / math.tau, p.rope_theta)

    first, last = pair_that_turns(p.beta_fast or 32), pair_that_turns(p.beta_slow or 1)
    if p.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    scaled = _blend(frequencies, factor, (np.arange(pairs) - first) / (last - first or 1e-3))
    if p.attention_factor is not None:
        return scaled, p.attention_factor
    if p.mscale and p.mscale_all_dim:
        return scaled, _gain(p, p.mscale) / _gain(p, p.mscale_all_dim)
    return scaled, _gain(p, 1)


_SCALINGS: dict[str, Callable[[_Frequencies, _Parameters], tuple[_Frequencies, float]]] = {
    "default": lambda frequencies, p: (frequencies, 1.0),
    "linear": lambda frequencies, p: (frequencies / p.need("factor"), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "proportional": _proportional,
}
