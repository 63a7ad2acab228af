"""The commands and their flags. Exit codes: 1 for a failure, 2 for bad usage."""

import os
import sys
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, cast

from cyclopts import App, CycloptsError, Group, Parameter

from orchestrator.cli import bench as benchmark
from orchestrator.cli import conversation, profiling, status_view, watch_view
from orchestrator.cli.config_file import apply_config
from orchestrator.cli.flags import ConfigFile, ServeFlags, Switch
from orchestrator.cli.libraries import spare_transformers
from orchestrator.cli.lora import lora
from orchestrator.cli.plan import plan
from orchestrator.cli.remote import Address, Remote
from orchestrator.cli.terminal import complain
from orchestrator.config.settings import Settings, UsageError
from sliceway import Client, Options, SlicewayError
from workers.errors import ServingError

app = App(
    name="sliceway",
    help="Serve one large language model across many hosts.",
    version=lambda: version("sliceway"),
    default_parameter=Parameter(negative_iterable=()),
    config=apply_config,
)


@Parameter(name="*", group=Group("Generation"))
@dataclass(frozen=True, kw_only=True)
class GenerationFlags:
    lora: str | None = None
    """The name of an adapter to answer with."""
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
    json_schema: str | None = None
    """Answer in JSON that fits this schema, itself given as JSON."""
    regex: str | None = None
    """Answer with text that matches this."""
    choice: Annotated[list[str] | None, Parameter(json_list=False)] = None
    """Answer with one of these. May be repeated."""


def _options(flags: GenerationFlags | None) -> Options:
    return cast(Options, asdict(flags or GenerationFlags()))


@app.command
def serve(model: str, /, *, config: ConfigFile = None, settings: ServeFlags = None) -> None:
    """Serve a model until stopped.

    Parameters
    ----------
    model
        A hub name, a folder that every host has, or a URL: s3://, gs://, https:// or hf://.
    """
    from orchestrator.cli.serving import serve_until_stopped  # Ray is slow to import.

    serve_until_stopped(model, settings or Settings())


@app.command
def generate(
    prompt: str,
    /,
    *,
    model: str | None = None,
    chat: Switch = False,
    flags: GenerationFlags | None = None,
    address: Address | None = None,
    config: ConfigFile = None,
    settings: ServeFlags = None,
) -> None:
    """Stream one answer, from a running server or from a model started just for it.

    Parameters
    ----------
    prompt
        The text to continue.
    model
        A hub name, a folder or a URL to start a server for.
    chat
        Send the prompt as a user's message, through the model's chat template.
    """
    settings = settings or Settings()
    if address is not None and model is not None:
        raise UsageError("give either --server and its TLS flags or --model, not both")
    if model is None and replace(settings, api_key=()) != Settings():
        raise UsageError("flags that configure a server need --model")
    if not prompt:
        raise UsageError("the prompt is empty")

    def ask(client: Client) -> None:
        with client:
            message = [{"role": "user", "content": prompt}] if chat else prompt
            conversation.print_answer(client, message, _options(flags))

    if model is None:
        key = next(iter(settings.api_key), None)
        ask(Client(**(address or Address()).keywords(), api_key=key))
    else:
        from orchestrator.cli.serving import serve_for

        serve_for(ask, model, settings)


app.command(plan)
app.command(lora)


@app.command
def batch(
    input: str,
    output: str,
    /,
    *,
    model: str | None = None,
    config: ConfigFile = None,
    settings: ServeFlags = None,
) -> None:
    """Answer a file of requests in OpenAI's batch format. Run it again to continue.

    Parameters
    ----------
    input
        A JSON Lines file with a request on each line.
    output
        The file that gets a record for each line.
    model
        A hub name, a folder or a URL. Default: the first that a request names.
    """
    from orchestrator.cli.batch import run_batch

    run_batch(input, output, model, settings or Settings())


@app.command
def chat(
    *, system: str | None = None, flags: GenerationFlags | None = None, remote: Remote | None = None
) -> None:
    """Chat with a running server. Ctrl-C stops an answer and Ctrl-D leaves.

    Parameters
    ----------
    system
        A system message to begin with.
    """
    with _connect(remote) as client:
        conversation.chat(client, system, _options(flags))


@app.command
def status(*, json: Switch = False, watch: Switch = False, remote: Remote | None = None) -> None:
    """Show a server's state, KV cache and workers.

    Parameters
    ----------
    json
        Print JSON.
    watch
        Draw the pipeline anew every second, until Ctrl-C.
    """
    with _connect(remote) as client:
        if watch:
            watch_view.watch(client, json)
        else:
            status_view.show(client.status(), json)


@app.command
def profile(
    *, seconds: float = 3, output: Path = Path("traces"), remote: Remote | None = None
) -> None:
    """Record a JAX trace on every host of a running server.

    Parameters
    ----------
    seconds
        How long to record, up to 60.
    output
        The folder to save the traces in.
    """
    with _connect(remote) as client:
        profiling.save_traces(client, seconds, output)


@app.command
def bench(
    *, load: benchmark.Load | None = None, json: Switch = False, remote: Remote | None = None
) -> None:
    """Measure a server's throughput and latency, with prompts of random tokens.

    Parameters
    ----------
    json
        Print JSON.
    """
    benchmark.show(benchmark.run(remote or Remote(), load or benchmark.Load()), json)


def _connect(remote: Remote | None) -> Client:
    return Client(**(remote or Remote()).keywords())


def main() -> None:
    spare_transformers()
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
