"""What releases declare is still there: the protocol, Python's names, flags and chart values."""

import json
import sys

import pytest

import sliceway
from orchestrator import api
from tests.release import chart, checkpoints, declared
from tests.release.facts import RELEASES, assert_kept, breaks, load
from tests.support.processes import run

# Given here, so that no edit of protos/buf.yaml can loosen them.
BUF_RULES = json.dumps(
    {"version": "v2", "modules": [{"path": "protos"}], "breaking": {"use": ["FILE"]}}
)
SERVE = """
import json, sys
from orchestrator.api import ServingError, serve
for flags in json.loads(sys.argv[2]):
    try:
        serve(sys.argv[1], weights=lambda wanted: [], **flags)
    except ServingError as error:
        print(error)
"""


def test_there_are_releases_to_compare_with():
    assert RELEASES


def test_the_checkpoints_have_the_bytes_that_were_recorded(release, models):
    assert_kept(release / "checkpoints.json", checkpoints.checksums(models))


def test_the_protocol_only_grows(release, tmp_path):
    against = ["--against", release / "protocol.binpb", "--config", BUF_RULES]
    done = declared.buf("breaking", *against, cache=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_sdk_keeps_its_names_and_signatures(release):
    assert_kept(release / "sdk.json", declared.python_names(sliceway))


def test_the_api_keeps_its_names_and_signatures(release):
    assert_kept(release / "api.json", declared.python_names(api))


def test_serve_takes_every_flag_as_a_keyword(release, tmp_path):
    """It gets as far as the model, which is an empty folder. A refused keyword is a UsageError."""
    ports = {"grpc_port": 0, "http_port": 0}
    defaults = {
        name.removeprefix("sliceway serve --").replace("-", "_"): fact["default"]
        for name, fact in load(release / "flags.json").items()
        if name.startswith("sliceway serve --") and not name.startswith("sliceway serve --no-")
    }
    del defaults["config"]
    other_forms = {
        "api_key": "key",
        "lora_modules": {"sql": "acme/sql"},
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 2},
    }
    calls = json.dumps([defaults | ports, other_forms | ports])
    done = run("-c", SERVE, tmp_path, calls, program=sys.executable)
    assert done.stdout.count("config.json") == 2, done.stdout


def test_commands_keep_their_flags_choices_and_defaults(release):
    assert_kept(release / "flags.json", declared.flags())


def test_plan_keeps_the_keys_and_types_of_its_json(release, models):
    assert_kept(release / "plan.json", declared.plan_json(models))


def test_the_chart_keeps_its_values_and_defaults(release):
    assert_kept(release / "chart.json", chart.values())


def test_released_values_files_deploy_what_they_did(release):
    assert_kept(release / "deployments.json", chart.rendered(release / "values"))


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ({"on": True, "names": ["a", "b"], "requires": [], "new": 1}, []),
        ({"names": ["a"], "requires": ["x"]}, ["f: on is gone"]),
        ({"on": 1, "names": ["a"], "requires": ["x"]}, ["f: on was True, and is 1"]),
        ({"on": True, "names": ["b"], "requires": ["x"]}, ["f: names: 'a' is gone"]),
        ({"on": True, "names": "a", "requires": ["x"]}, ["f: names was ['a'], and is 'a'"]),
        ({"on": True, "names": ["a"], "requires": ["x", "y"]}, ["f: requires 'y' too"]),
    ],
)
def test_only_additions_are_no_break(current, expected):
    released = {"on": True, "names": ["a"], "requires": ["x"]}
    assert list(breaks({"f": released}, {"f": current})) == expected
