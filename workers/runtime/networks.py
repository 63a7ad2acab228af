"""Picks the model back end that a plan names."""

from jax.sharding import Mesh

from workers.errors import ServingError
from workers.kernels.plain import Kernels
from workers.messages import StepLimits
from workers.models.hybrid.network import HybridNetwork
from workers.models.network import FlaxNetwork, Network


def build_network(kernels: Kernels, mesh: Mesh, layers: range, limits: StepLimits) -> Network:
    if kernels.layout.config.hybrid is not None:
        return HybridNetwork(kernels, layers, limits)
    if kernels.layout.config.vllm is None:
        return FlaxNetwork(kernels, layers)
    try:
        from workers.vllm_backend.network import VllmNetwork
    except ImportError as error:
        raise ServingError(
            f"this model needs Sliceway's [vllm] extra on every host: {error}"
        ) from error
    return VllmNetwork(kernels, mesh, layers)
