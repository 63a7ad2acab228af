"""What both ports need of the server behind them."""

from collections.abc import AsyncGenerator
from typing import Protocol

from orchestrator.gateway.generation import Generator
from orchestrator.metrics import Metrics
from sliceway.v1 import inference_pb2 as pb


class Backend(Protocol):
    model_name: str
    metrics: Metrics

    @property
    def healthy(self) -> bool: ...

    @property
    def detail(self) -> str:
        """What is amiss, if anything."""

    def generator(self) -> Generator:
        """Raises `SlicewayError` unless the server is ready."""

    async def status(self) -> pb.GetStatusResponse: ...

    def profile(self, seconds: float) -> AsyncGenerator[pb.ProfileResponse, None]: ...
