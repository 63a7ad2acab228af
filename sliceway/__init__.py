"""The Sliceway client. It needs only grpcio and protobuf."""

from sliceway.async_client import AsyncClient
from sliceway.client import Client
from sliceway.errors import SlicewayError
from sliceway.requests import Message, Options
from sliceway.results import Candidate, Chunk, Result, TokenLogprobs, Usage
from sliceway.status import KvStatus, RequestCounts, Status, WorkerStatus

__all__ = [
    "AsyncClient",
    "Candidate",
    "Chunk",
    "Client",
    "KvStatus",
    "Message",
    "Options",
    "RequestCounts",
    "Result",
    "SlicewayError",
    "Status",
    "TokenLogprobs",
    "Usage",
    "WorkerStatus",
]
