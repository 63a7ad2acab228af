"""What a stage's programs need of a model, and that for our own decoder."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax
from numpy.typing import NDArray

from workers.kernels.batch import Batch
from workers.kernels.plain import Kernels
from workers.models.adapters import Adapters
from workers.models.blocks import Weights
from workers.models.decoder import Decoder, Head, head_slots, tap_name

Tensors = dict[str, jax.Array]


class Network(Protocol):
    """The last stage's `layers` gives "hidden", which is what its `head` takes."""

    per_device: bool  # Whether its functions take one device's part of each array, or the whole.
    constants: dict[str, NDArray[Any]]  # Every device holds these, among the weights.
    carried: Mapping[str, tuple[int, ...]]  # What comes from the stage before, for each token.
    head_inputs: int
    head_keys: list[str]  # The weights that `head` needs.

    def layers(
        self, weights: Weights, caches: Tensors, inputs: Tensors, batch: Batch
    ) -> tuple[Tensors, Tensors]: ...

    def head(
        self, weights: Weights, hidden: jax.Array, rows: jax.Array, adapters: jax.Array
    ) -> jax.Array:
        """`adapters` is like a batch's, for these rows."""


class FlaxNetwork:
    per_device = True

    def __init__(self, kernels: Kernels, layers: range) -> None:
        self._kernels, self._layers, config = kernels, layers, kernels.layout.config
        self.constants: dict[str, NDArray[Any]] = {}
        names = ["hidden", *(tap_name(tap) for tap in config.taps if tap < layers.start)]
        self.carried: Mapping[str, tuple[int, ...]] = dict.fromkeys(names, (config.hidden_size,))
        self.head_inputs = config.hidden_size
        slots = head_slots(kernels.layout, layers) if layers.stop == config.num_layers else []
        self.head_keys = [key for slot in slots for key in slot.arrays]

    def layers(
        self, weights: Weights, caches: Tensors, inputs: Tensors, batch: Batch
    ) -> tuple[Tensors, Tensors]:
        adapters = Adapters(self._kernels.layout, self._layers, weights, batch.adapters)
        decoder = Decoder(self._kernels, weights, self._layers, adapters)
        outputs, pool = decoder(inputs, caches["pool"], batch)
        return outputs, {"pool": pool}

    def head(
        self, weights: Weights, hidden: jax.Array, rows: jax.Array, adapters: jax.Array
    ) -> jax.Array:
        own = Adapters(self._kernels.layout, self._layers, weights, adapters)
        return Head(self._kernels, weights, self._layers, own)(hidden, rows)
