"""What users stored with a release still opens whole."""

import json
import shlex
import shutil

import pytest

from tests.release import internals, stored
from tests.release.checkpoints import TABLE_BYTES, asked_range
from tests.release.facts import assert_kept, breaks, shape


def test_a_config_file_means_the_flags_that_it_did(release):
    files = sorted((release / "config").glob("*.yaml"))
    assert files
    for file in files:
        flags = shlex.split(file.with_suffix(".flags").read_text())
        for command in ("serve", "plan"):
            expected = internals.parse(command, *flags)
            assert internals.parse(command, "--config", file) == expected, file.name
            assert expected != internals.parse(command, flags[0]), file.name


def test_a_finished_batch_output_is_known_as_finished(release, models, tmp_path):
    finished = release / "batch" / "finished.jsonl"
    output = shutil.copy(finished, tmp_path / "output.jsonl")
    stored.run_batch(models, release / "batch" / "input.jsonl", output)
    assert output.read_bytes() == finished.read_bytes()


def by_id(data):
    """The records without the times at which they were made, or how much was cached then."""
    records = [json.loads(line) for line in data.splitlines()]
    for record in records:
        body = (record["response"] or {}).get("body", {})
        if "choices" in body:
            texts = [
                choice.get("text") or choice["message"]["content"] for choice in body["choices"]
            ]
            record["shape"] = shape(record)
            record["response"]["body"] = {
                "texts": str(texts),
                **{key: body[key] for key in ("id", "model", "system_fingerprint")},
            }
    assert len({record["id"] for record in records}) == len(records)
    return {record["id"]: record for record in records}


@pytest.mark.slow
def test_a_half_done_batch_goes_on_without_redoing_or_losing_a_line(release, models, tmp_path):
    folder = release / "batch"
    whole, _, torn = (folder / "half-done.jsonl").read_bytes().rpartition(b"\n")
    assert torn
    output = shutil.copy(folder / "half-done.jsonl", tmp_path / "output.jsonl")
    stored.run_batch(models, folder / "input.jsonl", output)
    assert output.read_bytes().startswith(whole + b"\n")
    expected, found = by_id((folder / "finished.jsonl").read_bytes()), by_id(output.read_bytes())
    assert found.keys() == expected.keys()
    assert list(breaks(expected, found)) == []


def files_of(folder):
    return {
        path.relative_to(folder): (path.stat().st_ino, path.stat().st_mtime_ns)
        for path in folder.rglob("*.rows")
    }


@pytest.mark.slow
@pytest.mark.parametrize("scheme", stored.TABLE_URLS)
def test_a_table_cache_is_used_without_fetching_again(release, models, tmp_path, scheme):
    # One is where its flag says, and the others where XDG_CACHE_HOME puts them.
    cache = tmp_path / ("elsewhere" if scheme == "s3" else "sliceway/tables")
    flags = ["--table-cache-dir", cache] if scheme == "s3" else []
    before = files_of(shutil.copytree(release / "tables" / scheme, cache))
    assert before
    with stored.table_server(models, stored.TABLE_URLS[scheme], tmp_path, *flags) as (
        server,
        files,
    ):
        assert_kept(release / "hybrid.json", stored.table_facts(server))
    table_start = (models / "hybrid" / "model.safetensors").stat().st_size - TABLE_BYTES
    ranges = [asked_range(each) for each in files.requests if "range" in each.headers]
    assert max(last for _, last in ranges) == table_start - 1
    assert files_of(cache) == before
    # The other variables that name folders were followed too.
    assert (tmp_path / "hub").exists() == (scheme == "hf")
    assert not (tmp_path / "sliceway" / "programs").exists()
