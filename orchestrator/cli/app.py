"""The commands and their flags. Exit codes: 1 for a failure, 2 for bad usage."""

import os
import sys
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Annotated, cast

from cyclopts import App, CycloptsError, Group, Parameter

from orchestrator.cli import bench as benchmark
from orchestrator.cli import conversation, status_view
from orchestrator.cli.terminal import complain
from orchestrator.settings import Settings, UsageError
from sliceway import Client, Options, SlicewayError
from sliceway.connection import DEFAULT_ADDRESS, RESUME_TIMEOUT_S
from workers.errors import ServingError

app = App(
    name="sliceway",
    help="Serve one large language model across many hosts.",
    version=lambda: version("sliceway"),
    default_parameter=Parameter(negative_iterable=()),
)

Switch = Annotated[bool, Parameter(negative=())]
ServeFlags = Annotated[Settings | None, Parameter(group=Group("Server"))]


@Parameter(name="*", group=Group("Generation"))
@dataclass(frozen=True, kw_only=True)
class GenerationFlags:
    max_tokens: int | None = None
    """Default: until the model stops or the context is full."""
    temperature: float | None = None
    """0 is greedy. This and the next four default to the model's generation_config.json."""
    top_k: int | None = None
    """Sample among this many of the likeliest tokens."""
    top_p: float | None = None
    """Sample among the likeliest tokens that add up to this probability."""
    min_p: float | None = None
    """Drop tokens less likely than this share of the likeliest."""
    repetition_penalty: float | None = None
    """Above 1, discourages tokens of the prompt and the output."""
    presence_penalty: float | None = None
    """Subtracted from the logit of each token in the output."""
    frequency_penalty: float | None = None
    """Subtracted once for each time that a token is in the output."""
    seed: int | None = None
    """Makes sampling repeatable."""
    stop: Annotated[list[str] | None, Parameter(json_list=False, allow_leading_hyphen=True)] = None
    """End the text before this string. May be repeated."""
    ignore_eos: Switch = False
    """Go on past end-of-sequence tokens."""


def _options(flags: GenerationFlags | None) -> Options:
    return cast(Options, asdict(flags or GenerationFlags()))


@app.command
def serve(model: str, /, *, settings: ServeFlags = None) -> None:
    """Serve a model until stopped.

    Parameters
    ----------
    model
        A hub name, or a folder that every host has.
    """
    from orchestrator.cli.serving import serve_until_stopped  # Ray is slow to import.

    serve_until_stopped(model, settings or Settings())


@app.command
def generate(
    prompt: str,
    /,
    *,
    server: str | None = None,
    model: str | None = None,
    chat: Switch = False,
    flags: GenerationFlags | None = None,
    settings: ServeFlags = None,
) -> None:
    """Stream one answer, from a running server or from a model started just for it.

    Parameters
    ----------
    prompt
        The text to continue.
    server
        HOST:PORT of a running server. Default, without --model: 127.0.0.1:9000.
    model
        A hub name or a folder to start a server for.
    chat
        Send the prompt as a user's message, through the model's chat template.
    """
    if server is not None and model is not None:
        raise UsageError("give either --server or --model, not both")
    if model is None and settings is not None:
        raise UsageError("flags that configure a server need --model")
    if not prompt:
        raise UsageError("the prompt is empty")

    def ask(address: str) -> None:
        # A server of our own never comes back once it has gone.
        with Client(address, resume_timeout=0 if model else RESUME_TIMEOUT_S) as client:
            message = [{"role": "user", "content": prompt}] if chat else prompt
            conversation.print_answer(client, message, _options(flags))

    if model is None:
        ask(server or DEFAULT_ADDRESS)
    else:
        from orchestrator.cli.serving import serve_for

        serve_for(ask, model, settings or Settings())


@app.command
def chat(
    *,
    server: str = DEFAULT_ADDRESS,
    system: str | None = None,
    flags: GenerationFlags | None = None,
) -> None:
    """Chat with a running server. Ctrl-C stops an answer and Ctrl-D leaves.

    Parameters
    ----------
    server
        HOST:PORT of the server.
    system
        A system message to begin with.
    """
    with Client(server) as client:
        conversation.chat(client, system, _options(flags))


@app.command
def status(*, server: str = DEFAULT_ADDRESS, json: Switch = False) -> None:
    """Show a server's state, KV cache and workers.

    Parameters
    ----------
    server
        HOST:PORT of the server.
    json
        Print JSON.
    """
    with Client(server) as client:
        status_view.show(client.status(), json)


@app.command
def bench(
    *, server: str = DEFAULT_ADDRESS, load: benchmark.Load | None = None, json: Switch = False
) -> None:
    """Measure a server's throughput and latency, with prompts of random tokens.

    Parameters
    ----------
    server
        HOST:PORT of the server.
    json
        Print JSON.
    """
    benchmark.show(benchmark.run(server, load or benchmark.Load()), json)


def main() -> None:
    try:
        app(exit_on_error=False, print_error=False)
    except (CycloptsError, UsageError) as error:
        complain(f"{error} (see --help)")
        sys.exit(2)
    except (ServingError, SlicewayError) as error:
        complain(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # Our reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
