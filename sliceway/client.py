"""The blocking client."""

import time
from collections.abc import Generator, Sequence
from typing import Self, Unpack

import grpc

from sliceway import connection, requests
from sliceway.connection import GENERATE_TIMEOUT_S, QUICK_TIMEOUT_S
from sliceway.errors import SlicewayError, translated
from sliceway.requests import Messages, Options, Prompt
from sliceway.results import Chunk, Result, read_chunk, read_result
from sliceway.status import Status, read_status
from sliceway.v1 import inference_pb2 as pb
from sliceway.v1.inference_pb2_grpc import InferenceServiceStub


class Client:
    """A connection to a server, which threads may share. Every `timeout` is in seconds."""

    def __init__(self, address: str = connection.DEFAULT_ADDRESS) -> None:
        self.address = address
        self._channel = grpc.insecure_channel(address, connection.channel_options(address))
        self._stub = InferenceServiceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the calls that are still open."""
        self._channel.close()

    def wait_ready(self, timeout: float = 300) -> Status:
        """Waits for the server to listen and to finish starting."""
        wait = connection.ReadyWait(self.address, timeout)
        while True:
            answer: Status | SlicewayError
            try:
                answer = self.status(timeout=wait.call_timeout())
                if answer.state == "ready":
                    return answer
            except SlicewayError as error:
                answer = error
            wait.not_yet(answer)
            time.sleep(connection.POLL_S)

    def status(self, *, timeout: float = QUICK_TIMEOUT_S) -> Status:
        with translated():
            return read_status(self._stub.GetStatus(pb.GetStatusRequest(), timeout=timeout))

    def generate(
        self, prompt: Prompt, *, timeout: float = GENERATE_TIMEOUT_S, **options: Unpack[Options]
    ) -> Result:
        """Continues text or token ids, or answers chat messages."""
        return self._generate(requests.prompt_message(prompt), options, timeout)

    def chat(
        self, messages: Messages, *, timeout: float = GENERATE_TIMEOUT_S, **options: Unpack[Options]
    ) -> Result:
        """The assistant's next message. To stream it, give the messages to `stream`."""
        return self._generate(requests.chat_message(messages), options, timeout)

    def stream(
        self, prompt: Prompt, *, timeout: float = GENERATE_TIMEOUT_S, **options: Unpack[Options]
    ) -> Generator[Chunk, None, None]:
        """Like `generate`, in chunks. Closing or dropping the iterator cancels the work."""
        request = pb.GenerateStreamRequest(
            prompt=requests.prompt_message(prompt), options=requests.options_message(options)
        )
        call = self._stub.GenerateStream(request, timeout=timeout)
        try:
            with translated():
                for reply in call:
                    yield read_chunk(reply.output)
        finally:
            call.cancel()

    def tokenize(
        self, prompt: Prompt, *, add_special_tokens: bool = True, timeout: float = QUICK_TIMEOUT_S
    ) -> list[int]:
        """The ids that `generate` would start from."""
        request = pb.TokenizeRequest(
            prompt=requests.prompt_message(prompt), add_special_tokens=add_special_tokens
        )
        with translated():
            return list(self._stub.Tokenize(request, timeout=timeout).token_ids)

    def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        skip_special_tokens: bool = False,
        timeout: float = QUICK_TIMEOUT_S,
    ) -> str:
        request = requests.detokenize_message(token_ids, skip_special_tokens)
        with translated():
            return self._stub.Detokenize(request, timeout=timeout).text

    def _generate(self, prompt: pb.Prompt, options: Options, timeout: float) -> Result:
        request = pb.GenerateRequest(prompt=prompt, options=requests.options_message(options))
        with translated():
            return read_result(self._stub.Generate(request, timeout=timeout).output)
