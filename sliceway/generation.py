"""One generation as the client sees it, across as many connections as it takes."""

import secrets
import time

from grpc import StatusCode

from sliceway.credentials import Metadata
from sliceway.errors import SlicewayError
from sliceway.requests import REQUEST_ID, Options, is_request_id, options_message
from sliceway.results import Chunk, Result, WholeOutput, read_chunk, read_result
from sliceway.v1 import inference_pb2 as pb

_RETRY_S = 0.2
_BROKEN = (StatusCode.UNAVAILABLE, StatusCode.CANCELLED)  # A stopping server may give either.


class Generation:
    """It keeps all that a server needs to carry on, so the server keeps nothing."""

    def __init__(
        self,
        prompt: pb.Prompt,
        options: Options,
        timeout: float,
        resume_timeout: float,
        servers: int,
        metadata: Metadata,
    ) -> None:
        self.request = pb.GenerateStreamRequest(prompt=prompt, options=options_message(options))
        self._deadline = time.monotonic() + timeout
        self._resume_timeout, self._servers = resume_timeout, servers
        self._id = options.get("request_id") or secrets.token_hex(8)
        if not is_request_id(self._id):
            raise SlicewayError(
                StatusCode.INVALID_ARGUMENT, "request_id must be 1 to 128 letters, digits or _.:=-"
            )
        self.metadata = (*metadata, (REQUEST_ID, self._id))
        self.finished = False
        self._whole = WholeOutput()
        self._failures = 0
        self._first_failure: tuple[float, SlicewayError] | None = None

    @property
    def time_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def result(self) -> Result:
        return read_result(self._whole.joined(), self._id)

    def read(self, reply: pb.GenerateStreamResponse) -> Chunk | None:
        request, output = self.request, reply.output
        self._failures, self._first_failure = 0, None
        if reply.HasField("accepted"):
            # From now on the prompt is its ids, since a chat template may render differently later.
            request.prompt.token_ids.CopyFrom(reply.accepted.prompt)
            request.options.seed = reply.accepted.seed
            request.options.max_tokens = reply.accepted.max_tokens
            request.resume.model.CopyFrom(reply.accepted.model)
            return None
        if not request.resume.token_ids:
            request.resume.cached_tokens = reply.cached_tokens
        request.resume.token_ids.extend(output.token_ids)
        request.resume.num_characters += len(output.text)
        self._whole.add(output)
        self.finished = bool(output.finish_reason)
        return read_chunk(output, self._id)

    def pause_after(self, error: SlicewayError) -> float:
        """Seconds to wait before trying the next server. Raises if it is not worth trying."""
        if error.code not in _BROKEN and error.retry_after is None:
            raise error
        self._failures += 1
        if self._failures % self._servers:
            return 0
        if not self.request.HasField("resume"):
            raise error  # No server has taken it on, so the caller loses nothing by hearing now.
        now = time.monotonic()
        since, cause = self._first_failure = self._first_failure or (now, error)
        if now - since >= self._resume_timeout:
            later = "" if cause is error else f" Resuming failed for {now - since:.0f} s: {error}"
            raise SlicewayError(cause.code, cause.message + later)
        return min(error.retry_after or _RETRY_S, self.time_left)
