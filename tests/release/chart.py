"""Facts about the Helm chart: its values, and what it makes of a values file."""

import base64
import json
import re

import yaml

from tests.deploy import helm

_FOLLOWS_THE_IMAGE = "image.rayVersion"


def _pod(role):
    term = {"matchExpressions": [{"key": f"mark-{role}-affinity", "operator": "Exists"}]}
    needed = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {
        "resources": {"requests": {"cpu": 3, "memory": "9Gi"}, "limits": {"memory": "9Gi"}},
        "nodeSelector": {"pool": f"mark-{role}-pool"},
        "tolerations": [{"key": f"mark-{role}-taint", "operator": "Exists"}],
        "affinity": {"nodeAffinity": needed},
        "annotations": {"note": f"mark-{role}-note"},
    }


_SECRETS = ("apiKey", "adminKey", "rayToken", "hubToken")
# Values files that set everything. Each text that begins with `mark-` is traced to where it lands.
MARKED = {
    "job-with-own-secrets": {
        "model": "s3://models/mark-model",
        "tpu": {
            "generation": "tpu7x",
            "topology": "2x2x2",
            "slices": 2,
            "hostsPerSlice": 2,
            "placementPolicy": "mark-policy",
        },
        "server": {
            "drain-timeout": 40,
            "http-port": 8100,
            "grpc-port": 9100,
            "pipeline-parallel-size": 2,
            "lora-modules": ["sql=s3://models/sql", {"name": "chat", "path": "s3://models/chat"}],
            "speculative-config": {"method": "ngram", "num_speculative_tokens": 5},
        },
        "image": {
            "repository": "mark-repository",
            "tag": "mark-tag",
            "pullPolicy": "Always",
            "pullSecrets": ["mark-pull"],
        },
        "secrets": {name: {"value": f"mark-{name.lower()}"} for name in _SECRETS},
        "modelCache": {"size": "7Gi", "storageClassName": "mark-model-class"},
        "compileCache": {"size": "3Gi", "storageClassName": "mark-compile-class"},
        "job": {"retries": 7},
        "service": {"type": "LoadBalancer", "annotations": {"note": "mark-service"}},
        "networkPolicy": {
            peers: [{"podSelector": {"matchLabels": {"app": f"mark-{peers.lower()}"}}}]
            for peers in ("clients", "rayClients", "scrapers")
        },
        "podMonitor": {
            "enabled": True,
            "labels": {"team": "mark-monitor"},
            "endpoint": {"tlsConfig": {"serverName": "mark-endpoint"}},
        },
        "dashboard": {"enabled": True, "labels": {"team": "mark-dashboard"}},
        "head": _pod("head"),
        "worker": _pod("worker"),
        "env": [{"name": "NOTE", "value": "mark-env"}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "mark-volume"}}],
        "volumeMounts": [{"name": "data", "mountPath": "/mark-mount"}],
        "serviceAccountName": "mark-account",
        "podSecurityContext": {"seLinuxOptions": {"user": "mark-pod-context"}},
        "securityContext": {"seLinuxOptions": {"user": "mark-context"}},
    },
    "cluster-with-existing-secrets": {
        "model": "acme/mark-model",
        "kind": "RayCluster",
        "cpu": {"workers": 3},
        "server": {"enable-lora": True},
        "secrets": {name: {"existingSecret": f"mark-{name.lower()}"} for name in _SECRETS},
        "modelCache": {"existingClaim": "mark-model-claim"},
        "compileCache": {"existingClaim": "mark-compile-claim"},
        "networkPolicy": {"enabled": False},
    },
}


def values():
    """Each value's default, and the choices that the schema lists for it."""
    facts = {}

    def note_defaults(given, path):
        for key, value in given.items():
            name = f"{path}{key}"
            if isinstance(value, dict) and value:
                note_defaults(value, f"{name}.")
            else:
                facts[name] = {} if name == _FOLLOWS_THE_IMAGE else {"default": json.dumps(value)}

    def note_names(part, path):
        if "$ref" in part:
            part = schema["definitions"][part["$ref"].rpartition("/")[2]]
        if "enum" in part:
            facts[path.rstrip(".")]["choices"] = part["enum"]
        listed = {key: {} for key in part.get("propertyNames", {}).get("enum", ())}
        for key, own in (listed | part.get("properties", {})).items():
            facts.setdefault(f"{path}{key}", {})
            note_names(own, f"{path}{key}.")

    schema = json.loads((helm.CHART / "values.schema.json").read_text())
    note_defaults(yaml.safe_load((helm.CHART / "values.yaml").read_text()), "")
    note_names(schema, "")
    return facts


def rendered(folder):
    """What each values file in the folder deploys."""
    return {
        f"{path.name}: {key}": fact
        for path in sorted(folder.glob("*.yaml"))
        for key, fact in _deployment(helm.render(path)).items()
    }


def _deployment(objects):
    (workers,) = helm.cluster_spec(objects)["workerGroupSpecs"]
    service, pods = helm.one(objects, "Service"), helm.pod_templates(objects)
    secrets = {
        f"Secret {each['metadata']['name']} {key}": base64.b64decode(value).decode()
        for each in objects
        if each["kind"] == "Secret"
        for key, value in each["data"].items()
    }
    places = {f"{role} pod": pod for role, pod in pods.items()} | secrets
    for each in objects:
        if each["kind"] not in ("RayJob", "RayCluster", "Secret"):
            places.setdefault(each["kind"], []).append(each)
    facts = {
        "objects": sorted({each["kind"] for each in objects} | secrets.keys()),
        "config": yaml.safe_load(helm.server_config(objects)),
        "service": {"name": service["metadata"]["name"], "type": service["spec"]["type"]},
        "ports": {port["name"]: port["port"] for port in service["spec"]["ports"]},
        "workers": {key: workers.get(key) for key in ("replicas", "numOfHosts")},
        "retries": helm.one(objects, "RayJob", "RayCluster")["spec"].get("backoffLimit"),
    }
    for role in ("head", "worker"):
        spec = pods[role]["spec"]
        facts[f"{role} resources"] = spec["containers"][0]["resources"]
        facts[f"{role} nodes"] = spec.get("nodeSelector") or {}
    for place, content in places.items():
        if marks := sorted(set(re.findall(r"mark-[a-z-]+", json.dumps(content)))):
            facts[f"marks in {place}"] = marks
    return facts
