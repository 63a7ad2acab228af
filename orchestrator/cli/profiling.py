"""Saves a trace of every host, in the layout that XProf and TensorBoard read."""

import itertools
import time
from pathlib import Path

from orchestrator.cli.terminal import console
from orchestrator.config.settings import UsageError
from sliceway import Client


def save_traces(client: Client, seconds: float, output: Path) -> None:
    folder = output / "plugins" / "profile" / time.strftime("%Y_%m_%d_%H_%M_%S")
    client.status()  # A wrong address fails before any folder is made.
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        console.print(f"Recording for {seconds:g} s")
        for name, pieces in itertools.groupby(client.profile(seconds), lambda piece: piece[0]):
            folder.mkdir(exist_ok=True)
            path, partial = folder / Path(name).name, folder / ".partial"
            with partial.open("wb") as file:
                file.writelines(data for _, data in pieces)
            partial.rename(path)
            print(path)
    except OSError as error:
        if isinstance(error, BrokenPipeError):
            raise
        raise UsageError(f"cannot write to {output}: {error.strerror}") from None
