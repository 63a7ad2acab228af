"""The kinds of weight that layers are made of, each with its scheme of quantization."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from workers.specs.config import ModelConfig
from workers.specs.tensors import AnyAxis, Axis, Parameter, Tensor


@dataclass(frozen=True)
class Describer:
    """For one layer, or for what lies outside the layers. Modules are named from there."""

    config: ModelConfig
    layer: int | None

    def path(self, name: str) -> str:
        return f"model.{name}" if self.layer is None else f"model.layers.{self.layer}.{name}"

    def vector(self, name: str, tensors: Mapping[str, AnyAxis]) -> Parameter:
        parts = (Tensor(self.path(tensor), (axis,)) for tensor, axis in tensors.items())
        return Parameter(name, tuple(parts), self.layer)

    def norm(self, name: str, module: str, axis: AnyAxis) -> Parameter:
        return self.vector(name, {f"{module}.weight": axis})

    def linear(
        self,
        name: str,
        outputs: Mapping[str, AnyAxis],
        inputs: AnyAxis,
        bias: bool = False,
        delicate: bool = False,
    ) -> list[Parameter]:
        parts = (Tensor(self.path(f"{m}.weight"), (axis, inputs)) for m, axis in outputs.items())
        weight = Parameter(name, tuple(parts), self.layer)
        biases = self.vector(f"{name}_bias", {f"{m}.bias": axis for m, axis in outputs.items()})
        return [with_scheme(self.config, weight, delicate=delicate), *[biases] * bias]

    def mlp(self, module: str, prefix: str = "") -> list[Parameter]:
        gate_up = {f"{module}.gate_proj": Axis.MLP, f"{module}.up_proj": Axis.MLP}
        down, bias = {f"{module}.down_proj": Axis.HIDDEN}, self.config.mlp_bias
        return [
            *self.linear(f"{prefix}gate_up", gate_up, Axis.HIDDEN, bias),
            *self.linear(f"{prefix}down", down, Axis.MLP, bias),
        ]

    def mixture(self) -> list[Parameter]:
        experts = self.config.experts
        assert experts is not None
        gate, up, down = (f"{experts.module}.experts.{{}}.{name}" for name in experts.projections)
        router = {f"{experts.module}.{experts.router}": Axis.EXPERTS}
        return [
            *self.linear("router", router, Axis.HIDDEN, delicate=True),
            *self.linear("gate_up", dict.fromkeys((gate, up), Axis.EXPERT_MLP), Axis.HIDDEN),
            *self.linear("down", {down: Axis.HIDDEN}, Axis.EXPERT_MLP),
        ]


def with_scheme(
    config: ModelConfig, parameter: Parameter, module: str = "", delicate: bool = False
) -> Parameter:
    """No rule applies to a `delicate` matrix: a small one whose errors would change a choice."""
    if not parameter.is_matrix:
        return parameter
    quantization, parts = config.quantization, parameter.parts
    modules = [module] if module else [part.module for part in parts]
    scheme = quantization.stored_scheme(modules[0]) if delicate else quantization.scheme(modules)
    scales: tuple[Tensor, ...] = ()
    if (stored := quantization.stored) and quantization.is_stored(modules[0]):
        scales = tuple(
            Tensor(f"{part.module}.{stored.scale_name}", part.axes, stored.block) for part in parts
        )
    return replace(parameter, scheme=scheme, scales=scales)
