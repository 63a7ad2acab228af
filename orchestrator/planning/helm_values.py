"""The values with which the Helm chart deploys a plan."""

import json
import math
from dataclasses import fields
from typing import Any

from orchestrator.planning.report import Report
from orchestrator.planning.tpus import parse_slice
from orchestrator.settings import Settings, UsageError
from workers.specs.rules import inline

# The chart sets these itself, or they are secrets, or they name things on this machine.
_NOT_CARRIED = {
    *("tpu", "slices", "device", "devices_per_host", "ray_address", "placement_group"),
    *("host", "grpc_port", "http_port", "compile_cache_dir", "chat_template"),
    *("api_key", "api_key_file", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs"),
    *("admin_key", "admin_key_file"),
}
_DISK_MARGIN = 1.15


def helm_values(report: Report, layout: Settings) -> dict[str, Any]:
    values: dict[str, Any] = {"model": report.model}
    server = {
        field.name.replace("_", "-"): value
        for field in fields(layout)
        if (value := getattr(layout, field.name)) != field.default
        and field.name not in _NOT_CARRIED
    }
    if layout.quantization is not None:
        server["quantization"] = inline(layout.quantization)
    if layout.lora_modules:
        server["lora-modules"] = [f"{name}={path}" for name, path in layout.adapter_paths.items()]
    if layout.speculative_config is not None:
        server["speculative-config"] = speculation = json.loads(layout.speculative_config)
        if speculation.get("quantization"):
            speculation["quantization"] = inline(speculation["quantization"])
    if report.tpu is not None and layout.device == "cpu":
        raise UsageError("the Helm chart has no rehearsal; leave out --tpu or --device cpu")
    if report.tpu is not None:
        shape = parse_slice(report.tpu, report.devices_per_host)
        values["tpu"] = {
            "generation": shape.generation.name,
            "topology": shape.topology,
            "slices": report.slices,
            "hostsPerSlice": shape.hosts,
        }
    elif report.device_kind == "cpu":
        values["cpu"] = {"workers": report.hosts}
        server["devices-per-host"] = report.devices_per_host
    else:
        raise UsageError("the Helm chart deploys on TPUs or CPUs, not on GPUs")
    disk = max(stage.file_bytes_per_host for stage in report.stages) * _DISK_MARGIN
    return values | {"server": server, "modelCache": {"size": f"{math.ceil(disk / 2**30) + 1}Gi"}}
