"""All that the pins take from modules that are not public. When those move, change only this."""

import contextlib
import io

from orchestrator.cli.app import app
from workers.messages.startup import CompiledMemory

# `app` is the command's parser. It tells flags more exactly than --help, and starts no process.
# `CompiledMemory` is a stage's `compiled` in `plan --json`, which only the TPU compiler fills in.
__all__ = ["CompiledMemory", "app", "call", "parse"]


def parse(*arguments):
    """What the command would be called with. It can be compared with another such result."""
    _, bound, _ = app.parse_args(list(map(str, arguments)), exit_on_error=False, print_error=False)
    return {name: value for name, value in bound.arguments.items() if name != "config"}


def call(*arguments):
    """Runs the command in this process, which spares a second or two. Returns what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        app(list(map(str, arguments)), exit_on_error=False, result_action="return_value")
    return printed.getvalue()
