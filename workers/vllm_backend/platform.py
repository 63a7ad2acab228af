"""Makes vLLM see a platform of ours. It must be imported before vLLM's layers are.

An entry point would do the same, but for every program in the environment, a real vLLM included.
"""

from typing import Any

import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum


class OurPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"

    @classmethod
    def get_attn_backend_cls(cls, *arguments: Any, **options: Any) -> str:
        return f"{__package__}.internals.OurAttentionBackend"

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's own are never called."""


vllm.platforms._current_platform = OurPlatform()
