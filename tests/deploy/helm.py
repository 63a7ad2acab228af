"""Renders the chart with real Helm."""

import json
import tempfile

import yaml

from tests.deploy.programs import ROOT, call

CHART = ROOT / "deploy" / "helm" / "sliceway"
EXAMPLES = {path.stem: path for path in sorted((CHART.parent / "examples").glob("*.yaml"))}


class Refused(Exception):
    """Helm would not render the values. The message is Helm's."""


def render(*values_files, release="llm", **overrides) -> list[dict]:
    """The chart's objects. Overrides are merged over the files, as in `tpu={"slices": 2}`."""
    files = [f"--values={path}" for path in (*values_files, "-")]
    with tempfile.TemporaryDirectory() as home:
        done = call(
            "helm", "template", release, CHART, *files, home=home, stdin=json.dumps(overrides)
        )
    if done.returncode:
        raise Refused(done.stderr)
    return [found for found in yaml.safe_load_all(done.stdout) if found]


def one(objects, *kinds):
    (found,) = (each for each in objects if each["kind"] in kinds)
    return found


def cluster_spec(objects):
    spec = one(objects, "RayJob", "RayCluster")["spec"]
    return spec.get("rayClusterSpec", spec)


def pod_templates(objects):
    """By role: head, worker and, in a RayJob, submitter."""
    cluster = cluster_spec(objects)
    (group,) = cluster["workerGroupSpecs"]
    found = {"head": cluster["headGroupSpec"]["template"], "worker": group["template"]}
    if submitter := one(objects, "RayJob", "RayCluster")["spec"].get("submitterPodTemplate"):
        found["submitter"] = submitter
    return found


def server_config(objects) -> str:
    """The text of the file that `sliceway serve --config` is given."""
    maps = (each["data"] for each in objects if each["kind"] == "ConfigMap")
    (text,) = (data["server.yaml"] for data in maps if "server.yaml" in data)
    return text
