"""Which matrices are held in 8 bits, and how."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from workers.errors import LayoutError

QType = Literal["int8", "float8_e4m3fn"]
FP8: QType = "float8_e4m3fn"


@dataclass(frozen=True)
class Scheme:
    """Symmetric, with a scale for each output feature and each `tile` of the inputs."""

    qtype: QType
    activations: bool = False  # Whether inputs are quantized too, each token's on its own.
    tile: int | None = None  # None is all of the inputs.
    calibration: str = "absmax"


@dataclass(frozen=True)
class Rule:
    module_path: str  # A regular expression for the whole path.
    scheme: Scheme | None


@dataclass(frozen=True)
class StoredFp8:
    """The matrices that the checkpoint holds in fp8 already."""

    scale_name: str
    block: tuple[int | None, int | None]  # The outputs and inputs that share a scale; None is all.
    modules: frozenset[str] = frozenset()


def module_path(module: str) -> str:
    """As rules see a checkpoint's module. All of a layer's experts have one path."""
    return re.sub(r"\.{}|\[\d+\]", "", module).replace(".", "/")


@dataclass(frozen=True)
class Quantization:
    preset: str = ""  # The name of the rules, if they have one.
    rules: tuple[Rule, ...] = ()
    stored: StoredFp8 | None = None

    @property
    def label(self) -> str:
        return self.preset or ("rules" if self.rules else "fp8" if self.stored else "")

    @property
    def tiles(self) -> set[int]:
        found = {rule.scheme.tile for rule in self.rules if rule.scheme}
        return {tile for tile in (*found, self.stored and self.stored.block[1]) if tile}

    def is_stored(self, module: str) -> bool:
        return self.stored is not None and module in self.stored.modules

    def stored_scheme(self, module: str) -> Scheme | None:
        return (
            Scheme(FP8, tile=self.stored.block[1])
            if self.stored and self.is_stored(module)
            else None
        )

    def scheme(self, modules: Sequence[str]) -> Scheme | None:
        """Of modules that are fused into one matrix."""
        kinds = {(self._scheme(module), self.is_stored(module)) for module in modules}
        if len(kinds) > 1:
            raise LayoutError(
                f"{' and '.join(map(module_path, modules))} are multiplied as one matrix, so they "
                "must be quantized alike"
            )
        return kinds.pop()[0]

    def _scheme(self, module: str) -> Scheme | None:
        path, stored = module_path(module), self.stored_scheme(module)
        wanted = next((r.scheme for r in self.rules if re.fullmatch(r.module_path, path)), None)
        if stored is None:
            # What a checkpoint's makers left unquantized, only a rule of the user's own overrides.
            return None if self.stored and self.preset else wanted
        if wanted and wanted.qtype != FP8:
            raise LayoutError(
                f"--quantization asks for {wanted.qtype} in {path}, which the checkpoint holds in "
                "fp8 already. Leave the flag out, or use the model's bf16 weights."
            )
        return replace(stored, activations=bool(wanted and wanted.activations))
