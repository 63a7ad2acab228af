"""Records this checkout as a release: `python -m tests.release.record VERSION`."""

import shutil
import sys
import tempfile
from pathlib import Path

import yaml

import tests.conftest  # First, since it sets the environment of all that follows.

# isort: split
import sliceway
from orchestrator import api
from tests.deploy import helm
from tests.release import chart, checkpoints, declared, served, stored
from tests.release.facts import RECORDS, save
from tests.support.processes import run


def record_declared(out, models, scratch):
    image = out / "protocol.binpb"
    built = declared.buf("build", "protos", "--exclude-source-info", "-o", image, cache=scratch)
    assert built.returncode == 0, built.stderr
    save(out / "checkpoints.json", checkpoints.checksums(models))
    save(out / "sdk.json", declared.python_names(sliceway))
    save(out / "api.json", declared.python_names(api))
    save(out / "flags.json", declared.flags())
    save(out / "plan.json", declared.plan_json(models))


def record_chart(out, models, scratch):
    files = out / "values"
    files.mkdir()
    for path in helm.EXAMPLES.values():
        shutil.copy(path, files)
    for name, values in chart.MARKED.items():
        (files / f"{name}.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
    with checkpoints.stores(models, scratch):
        command = ["plan", "s3://models/llama", "--tpu", "v6e:2x2", "-pp", 2, "--max-loras", 2]
        done = run(*command, "--enable-lora", "--helm-values", files / "planned.yaml")
        assert done.returncode == 0, done.stderr
    save(out / "chart.json", chart.values())
    save(out / "deployments.json", chart.rendered(files))


def record_configs(out, models, scratch):
    keys = {
        name.split()[2][2:] for name in declared.flags() if name.startswith("sliceway serve --")
    }
    missing = {key for key in keys - {"config", *stored.EVERY_KEY} if not key.startswith("no-")}
    assert not missing, f"add {sorted(missing)} to EVERY_KEY in tests/release/stored.py"
    plain = {
        "every-key": yaml.safe_dump(stored.EVERY_KEY, sort_keys=False),
        "ngrams": yaml.safe_dump(stored.NGRAMS, sort_keys=False),
        "from-the-chart": helm.server_config(helm.render(out / "values/job-with-own-secrets.yaml")),
    }
    pairs = {name: (text, stored.as_flags(text)) for name, text in plain.items()}
    (out / "config").mkdir()
    for name, (text, flags) in (pairs | {"by-hand": stored.BY_HAND}).items():
        (out / "config" / f"{name}.yaml").write_bytes(text.encode())
        (out / "config" / f"{name}.flags").write_bytes(flags.encode())


def record_served(out, models, scratch):
    with served.llama_server(models) as server:
        for name, find in served.PINS.items():
            save(out / f"{name}.json", find(server))
        save(out / "streams.json", served.broken_streams(server))


def record_batch(out, models, scratch):
    """The output only grows, so a job that is killed leaves a prefix of the finished one."""
    folder = out / "batch"
    folder.mkdir()
    (folder / "input.jsonl").write_bytes(stored.batch_input().encode())
    stored.run_batch(models, folder / "input.jsonl", folder / "finished.jsonl")
    whole = (folder / "finished.jsonl").read_bytes()
    cut = whole.index(b'"choices"', whole.index(b'"custom_id":"late'))
    assert whole[cut:].count(b"\n") == 3, "a short line ended after a long one; record again"
    (folder / "half-done.jsonl").write_bytes(whole[:cut])


def record_tables(out, models, scratch):
    for scheme, url in stored.TABLE_URLS.items():
        home = scratch / scheme
        with stored.table_server(models, url, home) as (server, _):
            save(out / "hybrid.json", stored.table_facts(server))
        shutil.copytree(home / "sliceway" / "tables", out / "tables" / scheme)


STEPS = (record_declared, record_chart, record_configs, record_served, record_batch, record_tables)


def main(version):
    if (RECORDS / version).exists():
        sys.exit(f"{version} is recorded already, and a record is never changed")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        out, models = scratch / "record", checkpoints.write_all(scratch)
        out.mkdir()
        for step in STEPS:
            step(out, models, scratch)
        for path in filter(Path.is_file, out.rglob("*")):
            for local in (scratch, RECORDS.parents[2]):
                assert bytes(local) not in path.read_bytes(), f"{path.name} names {local}"
        shutil.copytree(out, RECORDS / version)


if __name__ == "__main__":
    try:
        if len(sys.argv) != 2:
            sys.exit(__doc__)
        main(sys.argv[1])
    finally:
        tests.conftest.pytest_unconfigure()
