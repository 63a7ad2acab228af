"""Prints answers as they stream in, one or a whole chat of them."""

import contextlib
import sys

from grpc import StatusCode

from orchestrator.cli.terminal import complain
from sliceway import Client, Message, Options, SlicewayError
from sliceway.requests import Prompt


def print_answer(client: Client, prompt: Prompt, options: Options) -> str:
    pieces = []
    try:
        with contextlib.closing(client.stream(prompt, **options)) as chunks:
            for chunk in chunks:
                pieces.append(chunk.text)
                print(chunk.text, end="", flush=True)
    finally:
        if pieces:
            print(flush=True)
    return "".join(pieces)


def chat(client: Client, system: str | None, options: Options) -> None:
    client.status()  # A wrong address fails now, and not after the first message is typed.
    interactive = sys.stdin.isatty()
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)
    history = [] if system is None else [Message(role="system", content=system)]
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            return
        if not line.strip():
            continue
        asked = [*history, Message(role="user", content=line)]
        # A turn that is interrupted or refused is left out, and the chat goes on.
        try:
            answer = print_answer(client, asked, options)
        except KeyboardInterrupt:
            if not interactive:
                raise
        except SlicewayError as error:
            if not interactive or error.code is not StatusCode.INVALID_ARGUMENT:
                raise
            complain(error.message)
        else:
            history = [*asked, Message(role="assistant", content=answer)]
