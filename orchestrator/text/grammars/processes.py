"""The controller's end of the processes in `matching`."""

import asyncio
import os
import signal
import socket
import subprocess
import weakref
from contextlib import suppress

import msgspec

from _sliceway import python_command
from orchestrator.text.grammars import matching
from orchestrator.text.grammars.matching import HEADER, Command, Reply

_START_SECONDS = 60
_FORK_SECONDS = 10
_REAP_SECONDS = 5


class ProcessLost(Exception):
    """The process has ended, most likely because it went over its budget."""


class CannotStart(Exception):
    """The host has no room for another process."""


class GrammarProcess:
    """A process that answers one command at a time. It ends when this object is dropped."""

    def __init__(self, link: socket.socket) -> None:
        link.setblocking(False)
        self._link = link
        self._pid = 0
        self._forking = asyncio.Lock()
        self.close = weakref.finalize(self, link.close)

    async def call(self, command: Command, seconds: float) -> Reply:
        """Raises `ProcessLost` or `TimeoutError`. Being late or cancelled kills the process."""
        data = msgspec.msgpack.encode(command)
        try:
            async with asyncio.timeout(seconds):
                await self._send(HEADER.pack(len(data)) + data)
                return await self._receive()
        except (TimeoutError, asyncio.CancelledError):
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            self.close()
            raise

    async def fork(self) -> "GrammarProcess":
        """A copy of an idle process. Raises `ProcessLost` if that has ended, or `CannotStart`."""
        try:
            async with self._forking:
                ours, theirs = socket.socketpair()
                child = GrammarProcess(ours)
                with theirs:
                    socket.send_fds(self._link, [HEADER.pack(0)], [theirs.fileno()])
                await child._greet(_FORK_SECONDS)
        except ConnectionError:
            raise ProcessLost from None
        except OSError as error:
            raise CannotStart(error) from None
        return child

    async def _greet(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                self._pid = (await self._receive()).pid
        except ProcessLost:
            raise CannotStart("it ended at once") from None
        except TimeoutError:
            raise CannotStart(f"it did not answer within {seconds} s") from None

    async def _send(self, data: bytes) -> None:
        try:
            await asyncio.get_running_loop().sock_sendall(self._link, data)
        except ConnectionError:
            raise ProcessLost from None

    async def _receive(self) -> Reply:
        loop, data = asyncio.get_running_loop(), bytearray()
        while len(data) < HEADER.size or len(data) < HEADER.size + HEADER.unpack_from(data)[0]:
            try:
                piece = await loop.sock_recv(self._link, 1 << 16)
            except ConnectionError:
                raise ProcessLost from None
            if not piece:
                raise ProcessLost
            data += piece
        return msgspec.msgpack.decode(memoryview(data)[HEADER.size :], type=Reply)


class RootProcess(GrammarProcess):
    """The one that all others descend from. They end with it, at the latest when Python exits."""

    @classmethod
    async def start(cls, vocabulary: matching.LoadVocabulary) -> "RootProcess":
        """Raises `CannotStart`."""
        try:
            ours, theirs = socket.socketpair()
            root = cls(ours)
            with theirs:
                process = _spawn(theirs)
            weakref.finalize(root, _kill_group, process)
            await root._greet(_START_SECONDS)
            await root.call(vocabulary, _START_SECONDS)
        except (OSError, ProcessLost) as error:
            raise CannotStart(str(error) or "it did not load the vocabulary") from None
        return root


def _spawn(link: socket.socket) -> subprocess.Popen[bytes]:
    return subprocess.Popen(python_command(matching.__name__), stdin=link.fileno(), process_group=0)


def _kill_group(leader: subprocess.Popen[bytes]) -> None:
    # Until the leader is reaped, no other group can have its id.
    with suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        leader.wait(_REAP_SECONDS)
