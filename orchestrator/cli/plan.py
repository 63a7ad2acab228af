"""`sliceway plan`"""

import asyncio
import json as json_format
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from orchestrator.cli import plan_view
from orchestrator.cli.flags import ConfigFile, ServeFlags, Switch
from orchestrator.cli.terminal import console
from orchestrator.config.settings import Settings, UsageError
from orchestrator.frontend.lora_registry import open_registry
from orchestrator.planning import helm_values as helm
from orchestrator.planning.compiling import compile_stages
from orchestrator.planning.hardware import Hardware, named_hardware
from orchestrator.planning.inspection import inspect_model
from orchestrator.planning.layouts import choose_layout, plan_on
from orchestrator.planning.model import Model
from orchestrator.planning.report import Report, make_report, with_compiled
from workers.checkpoint.remote.opening import public_name
from workers.errors import LayoutError

_OptionalFile = Annotated[
    list[str] | None, Parameter(consume_multiple=(0, 1), json_list=False, allow_repeating=False)
]


def plan(
    model: str,
    /,
    *,
    compile: Switch = False,
    json: Switch = False,
    helm_values: _OptionalFile = None,
    config: ConfigFile = None,
    settings: ServeFlags = None,
) -> None:
    """Show how a model would be served, and whether it fits. Of weights, only adapters are read.

    Parameters
    ----------
    model
        A hub name, a folder or a URL. It is planned for --tpu, or else for the cluster that
        `serve` would use.
    compile
        Compile each distinct stage with the real TPU compiler, which needs no TPU.
    json
        Print JSON.
    helm_values
        Write the Helm chart's values for this plan to the file given, or else print them.
    """
    settings = settings or Settings()
    values_to_stdout = helm_values in ([], ["-"])
    if json and values_to_stdout:
        raise UsageError("with --json, give --helm-values a file")
    hardware = named_hardware(settings)
    inspected = inspect_model(model, settings)
    _check_language(inspected, settings)
    asyncio.run(
        open_registry(settings.served_model_name or public_name(model), inspected, settings)
    )
    hardware = hardware or _live_hardware(settings)
    layout = choose_layout(inspected, settings, hardware)
    planned = plan_on(inspected, layout, hardware)
    report = make_report(inspected, layout, hardware, planned)
    if compile:
        if hardware.tpu is None:
            raise UsageError("--compile is for TPUs; give --tpu")

        def begin(stage: int) -> None:
            console.print(f"Compiling stage {stage} for {hardware.tpu}")

        memories = compile_stages(planned.stages, hardware.tpu, settings, begin)
        report = with_compiled(report, memories)

    if json:
        print(json_format.dumps(asdict(report), indent=2))
    else:
        plan_view.show(report, sys.stderr if values_to_stdout else sys.stdout)
    if not report.fits:
        raise LayoutError(report.problem)
    if helm_values is not None:
        path = None if values_to_stdout else Path(helm_values[0])
        _write_values(inspected, report, layout, path)


def _check_language(model: Model, settings: Settings) -> None:
    from orchestrator.text.processor import load_processor

    load_processor(model, settings)


def _live_hardware(settings: Settings) -> Hardware:
    from orchestrator.cluster.connection import ray_session  # Ray is slow to import.
    from orchestrator.cluster.survey import survey

    async def look() -> Hardware:
        async with ray_session(settings):
            return await survey(settings, must_measure=True)

    return asyncio.run(look())


def _write_values(model: Model, report: Report, layout: Settings, path: Path | None) -> None:
    text = helm.as_yaml(helm.helm_values(model, report, layout))
    for note in helm.notes(report, layout):
        console.print(note, soft_wrap=True)
    if path is None:
        print(text, end="")
        return
    try:
        path.expanduser().write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write --helm-values {path}: {error.strerror}") from None
