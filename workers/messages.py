"""All that the controller and the workers exchange.

The start-up messages travel through Ray. Those of the step path travel over links, as MessagePack.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from workers.checkpoint.headers import StoredTensor
from workers.checkpoint.reader import Region
from workers.checkpoint.sources import Source
from workers.specs.backends import ceil_div
from workers.specs.layout import Layout

Platform = Literal["cpu", "gpu", "tpu"]
KernelChoice = Literal["auto", "avx512-bf16", "avx2", "portable", "jax"]
# Gives (name, tensor) pairs. If it takes `wanted`, that says which names this host needs.
WeightsFactory = Callable[..., Iterable[tuple[str, Any]]]

MAX_TOP_LOGPROBS = 20


# Start-up


@dataclass(frozen=True)
class HostSetup:
    """What a worker must know before it starts JAX."""

    platform: Platform
    kernels: KernelChoice
    devices: int
    address: str  # This host's IP address, as the others reach it.
    rank: int  # Among the hosts of its stage.
    hosts: int  # In its stage.
    coordinator: str  # Where rank 0 of the stage listens.
    neighbours: int  # Workers that share this machine's memory, counting this one.
    compile_cache_dir: str | None
    timeout_s: float
    # None removes a variable, and a final * matches any.
    environment: Mapping[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class HostFacts:
    pid: int
    device_kind: str
    device_bytes: int  # The memory of each device. It does not depend on what is free just now.
    has_native_kernels: bool
    overridden: tuple[str, ...] = ()  # Variables that the setup changed, with their old values.


@dataclass(frozen=True)
class StepLimits:
    """The largest step and the size of the KV pool, which fix every compiled shape."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    num_pages: int
    max_draft_tokens: int = 0  # For one request in one step.
    adapter_slots: int = 0
    adapter_rank: int = 0
    state_slots: int = 0  # If the model has recurrent layers, each request needs one.
    tokens_back: int = 0  # How many tokens before each one the model's tables are hashed by.

    @property
    def pages_per_seq(self) -> int:
        return ceil_div(self.max_model_len, self.page_size)

    @property
    def max_logit_rows(self) -> int:
        """Draft tokens get the rows that requests leave, and a lone request always has enough."""
        return min(max(self.max_num_seqs, 1 + self.max_draft_tokens), self.max_num_batched_tokens)


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    tensors: Mapping[str, StoredTensor]


@dataclass(frozen=True)
class StagePlan:
    layout: Layout
    layers: range
    limits: StepLimits
    checkpoint: Checkpoint | None  # With neither this nor a factory, weights are made up.
    factory: WeightsFactory | None = None  # If given, the weights come from it.
    draft: "StagePlan | None" = None  # A whole model that runs beside the last stage.
    table_folder: str | None = None  # Where hosts keep the tables of a remote checkpoint.

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == self.layout.config.num_layers


@dataclass(frozen=True)
class CompileJob:
    """A stage to compile ahead of time."""

    plan: StagePlan
    topology: str  # Such as v6e:4x4.
    host_sizes: tuple[int, int, int]  # How one host's chips lie.
    kernels: KernelChoice


@dataclass(frozen=True)
class CompiledMemory:
    """What the TPU compiler says of each device, for the largest step."""

    argument_bytes: int = 0  # Weights, KV pool and batch.
    donated_bytes: int = 0
    scratch_bytes: int = 0  # Of the program that needs the most.
    code_bytes: int = 0
    refusal: str = ""


class Piece(NamedTuple):
    """A region of a checkpoint tensor that a host loaded, with the checksum of its raw elements."""

    tensor: str
    region: Region
    checksum: int


@dataclass(frozen=True)
class LoadReport:
    order_digest: str
    pieces: tuple[Piece, ...]
    bytes_read: int
    draft: "LoadReport | None" = None

    @property
    def all_bytes_read(self) -> int:
        return self.bytes_read + (self.draft.bytes_read if self.draft else 0)


@dataclass(frozen=True)
class WarmReport:
    kernels: str
    programs_compiled: int
    programs_from_cache: int


class Progress(NamedTuple):
    activity: str
    done: int
    total: int


class TimeSpent(NamedTuple):
    """Seconds. They add up to the time that has passed."""

    compute: float = 0.0
    transfer: float = 0.0
    idle: float = 0.0


class TableUse(NamedTuple):
    """Since the worker started."""

    rows_read: int = 0
    seconds_waited: float = 0.0
    fault: str = ""  # Why rows cannot be read just now.


class Heartbeat(NamedTuple):
    """A worker's sign of life."""

    number: int  # It goes up with each.
    progress: Progress
    cut_links: tuple[str, ...]  # By the addresses that they led to.
    started: int = 0  # Steps, in this epoch.
    finished: int = 0
    compilations: int = 0  # Since it was warm.
    time_spent: TimeSpent = TimeSpent()  # In this epoch.
    tables: TableUse = TableUse()


@dataclass(frozen=True)
class Wiring:
    """One host's links."""

    name: str
    senders: tuple[str, ...]  # The names of those who send to this host.
    receivers: tuple[str, ...]  # The addresses of the inboxes that get its output.
    first_stage: tuple[str, ...]  # In the last of several stages, the inbox that gets its tokens.
    peers: tuple[str, ...]  # Inboxes in its own stage. It only greets them, to test the route.
    patience_s: float  # How long a link may be silent before it counts as cut.


# The step path


class Sampling(msgspec.Struct, array_like=True, frozen=True):
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    logprobs: int | None = None  # How many of the likeliest tokens to report with each token.
    logit_bias: tuple[tuple[int, float], ...] = ()  # By token.

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)


# A chunk's only token may be `PENDING_TOKEN - row`: the one that step `Step.oldest` is still
# sampling from that row of its logits.
PENDING_TOKEN = -1


class Scoring(msgspec.Struct, array_like=True):
    """Tokens that are known already, and whose log-probabilities are wanted."""

    token_ids: list[int]  # For the first of a chunk's logit rows.
    logprobs: int


class DraftRequest(msgspec.Struct, array_like=True):
    """What the draft is to do for a chunk, after the target."""

    count: int  # Of draft tokens for what follows the newest token. With 0 it only catches up.
    start: int  # The first position that its pages lack.
    before: list[int]  # The tokens from there up to the chunk.
    after: int | None = None  # The token after the chunk, if that is known already.


class Chunk(msgspec.Struct, array_like=True, gc=False):
    """One request's part of a step. A worker remembers nothing of a request."""

    token_ids: list[int]
    start: int  # The position of the first token. All before it is in the pages already.
    pages: bytes  # int32 page ids, up to the last token's at least.
    logit_rows: int = 0  # How many of the last tokens get logits, to score or to sample from.
    sampling: Sampling = Sampling()
    history: bytes = b""  # For penalties only: the int32 ids so far, without a pending one.
    prompt_len: int = 0
    banned: tuple[int, ...] = ()  # Tokens that may not be sampled.
    # A bit for each token that may, from the lowest up; then the same for each draft token.
    grammar_mask: bytes | None = None
    scoring: Scoring | None = None
    adapter_slot: int | None = None
    state_slot: int | None = None
    num_draft_tokens: int = (
        0  # This many of the last tokens stand only if they are what is sampled.
    )
    draft_request: DraftRequest | None = None
    # For tables: the few tokens before the chunk, and some of the prompt's that follow it.
    before: tuple[int, ...] = ()
    upcoming: tuple[int, ...] = ()


class TokenLogprobs(msgspec.Struct, array_like=True):
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class Outcome(msgspec.Struct, array_like=True, gc=False):
    """What a step gave for one chunk: zero or more tokens, or an error."""

    token_ids: list[int] = []
    logprobs: list[TokenLogprobs] = []
    error: str | None = None
    scores: list[TokenLogprobs] = []  # For the chunk's `scoring`.
    drafted: list[int] = []  # The draft's draft tokens for what follows `token_ids`.


class Hello(msgspec.Struct, array_like=True, tag=0):
    """The first message on each link. It shows that the link is open."""

    sender: str


class Step(msgspec.Struct, array_like=True, tag=1):
    number: int
    chunks: list[Chunk]
    oldest: int = 0  # The first step whose result the controller lacked when it sent this one.

    @property
    def runs_ahead(self) -> bool:
        return any(chunk.token_ids[0] <= PENDING_TOKEN for chunk in self.chunks)


class TensorHeader(msgspec.Struct, array_like=True):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensors: Mapping[str, Any]) -> list["TensorHeader"]:
        return [cls(name, tensor.dtype.name, tensor.shape) for name, tensor in tensors.items()]


class Activations(msgspec.Struct, array_like=True, tag=2):
    """A stage's output for a step. The tensors' bytes follow in frames of their own."""

    number: int
    tensors: list[TensorHeader]


class StepResult(msgspec.Struct, array_like=True, tag=3):
    number: int
    outcomes: list[Outcome]  # One for each chunk, in order.


class Departure(msgspec.Struct, array_like=True, tag=4):
    """Goes just ahead of large activations, so that their receiver can time their passage."""


class Sampled(msgspec.Struct, array_like=True, tag=5):
    """Goes from the last stage back to the first, for a step that runs ahead of this one."""

    number: int
    token_ids: list[int]  # By row of logits.


class LoadLoRA(msgspec.Struct, array_like=True, tag=6):
    """Puts an adapter from the host's CPU cache into a slot, ahead of the next step."""

    slot: int
    entry: int
    tensors: list[TensorHeader] | None = None  # If set, they follow, and replace what is there.


Message = Hello | Step | Activations | StepResult | Departure | Sampled | LoadLoRA
