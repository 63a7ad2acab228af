"""Draws a plan."""

from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestrator.planning.memory import describe_weights, format_bytes
from orchestrator.planning.report import Report, StageReport

_BAR = 20
_PARTS = (("█", "blue"), ("▓", "green"), ("░", "yellow"))


def show(report: Report, file: TextIO) -> None:
    console = Console(file=file, markup=False, highlight=False, emoji=False)

    def say(text: str, style: str | None = None) -> None:
        console.print(text, style=style, soft_wrap=True)

    where = f"{report.slices} x {report.tpu}" if report.tpu else report.device_kind
    weights = describe_weights(report.dtype, report.quantization)
    say(f"{report.model} in {weights} on {where}", "bold")
    say(
        f"Layout: -dp {report.data_parallel_size} -pp {report.pipeline_parallel_size} "
        f"-tp {report.tensor_parallel_size}{' --enable-expert-parallel' * report.expert_parallel}, "
        f"on {report.hosts} host(s) of "
        f"{report.devices_per_host} device(s) with {format_bytes(report.device_bytes)} each"
    )
    console.print(_memory_table(report))
    for what, sizes in (
        ("adapter slots", [stage.adapter_bytes_per_device for stage in report.stages]),
        ("the draft", [stage.draft_bytes_per_device for stage in report.stages]),
    ):
        if parts := [f"{format_bytes(size)} in stage {n}" for n, size in enumerate(sizes) if size]:
            say(f"Of a device's weights, for {what}: {', '.join(parts)}.")
    if report.state_slots:
        state = max(stage.state_bytes_per_device for stage in report.stages)
        say(
            f"KV includes {report.state_slots} slots of recurrent state (--max-num-seqs): up to "
            f"{format_bytes(state)} on a device."
        )
    for number, stage in enumerate(report.stages):
        if stage.table_bytes_on_disk:
            say(
                f"Each host of stage {number} needs {format_bytes(stage.table_bytes_on_disk)} of "
                "fast local disk for tables, which take no device memory."
            )
    if report.stages[0].compiled is not None:
        console.print(_compiler_table(report))

    if not report.fits:
        short = report.shortfall_bytes_per_device
        say(
            "Does not fit" + (f": {format_bytes(short)} short on each device." if short else "."),
            "red",
        )
        if report.remedies:
            say("What would:\n" + "\n".join(f"  {remedy}" for remedy in report.remedies))
        return
    say(
        f"Fits, with a KV cache of {report.kv_cache_tokens:,} tokens in each replica and a context "
        f"of {report.max_model_len:,}.",
        "green",
    )
    say(_fp8_saving(report))
    for warning in report.warnings:
        say(warning, "yellow")
    if disk := max(stage.file_bytes_per_host for stage in report.stages):
        say(f"From the hub, a host downloads up to {format_bytes(disk)} of files.")
    else:
        say("Hosts stream their share, and keep no copy on disk.")
    if bound := report.tokens_per_s_bound:
        say(
            "Roofline bound, not a measurement, in tokens a second: at most "
            f"{bound.one_stream:,.0f} for one stream, {bound.all_streams:,.0f} for all, and "
            f"{bound.prefill:,.0f} in prefill."
        )


def _fp8_saving(report: Report) -> str:
    wide, narrow = report.kv_cache_by_dtype["auto"], report.kv_cache_by_dtype["fp8"]
    if (saving := 1 - narrow.bytes_per_token / max(wide.bytes_per_token, 1)) <= 0:
        return "--kv-cache-dtype fp8 saves nothing in this layout."
    return (
        f"--kv-cache-dtype fp8 saves {saving:.0%} of each token's bytes in this layout: "
        f"{narrow.kv_cache_tokens:,} tokens with it, {wide.kv_cache_tokens:,} without."
    )


def _sizes(stage: StageReport) -> tuple[int, int, int]:
    caches = stage.kv_bytes_per_device + stage.state_bytes_per_device
    return stage.weight_bytes_per_device, caches, stage.scratch_bytes_per_device


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _gib(*counts: int) -> list[str]:
    return [f"{count / 2**30:.2f}" for count in counts]


def _memory_table(report: Report) -> Table:
    table = _table(
        "Stage", "Layers", "A device, in GiB", "█ Weights", "▓ KV", "░ Scratch", "Host reads"
    )
    for number, stage in enumerate(report.stages):
        whole, bar, filled = max(report.device_bytes, sum(_sizes(stage))), Text(), 0
        for size, (mark, style) in zip(_sizes(stage), _PARTS, strict=True):
            filled += size
            bar.append(mark * (round(_BAR * filled / whole) - len(bar)), style)
        bar.append("·" * (_BAR - len(bar)), "dim")
        layers = f"{stage.layers[0]}-{stage.layers[1] - 1}"
        table.add_row(
            str(number), layers, bar, *_gib(*_sizes(stage), max(stage.bytes_read_per_host))
        )
    return table


def _compiler_table(report: Report) -> Table:
    table = _table("Stage", "Compiler, in GiB: arguments", "Of those, donated", "Scratch", "Code")
    refusals = []
    for number, stage in enumerate(report.stages):
        memory = stage.compiled
        assert memory is not None
        if memory.refusal:
            table.add_row(str(number), "refused")
            refusals.append(f"Stage {number}: {memory.refusal}")
        else:
            sizes = memory.argument_bytes, memory.donated_bytes, memory.scratch_bytes
            table.add_row(str(number), *_gib(*sizes, memory.code_bytes))
    table.caption = "\n".join(refusals) or None
    return table
