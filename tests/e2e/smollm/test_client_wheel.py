"""The SDK's own wheel. Installing it needs a package index."""

import json
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.support import reference
from tests.support.installs import ROOT, Environment, call, copy_source, make

APPLICATION = """
import asyncio, json, sys

import protos, workers
from sliceway import AsyncClient, Client

options = {"max_tokens": 12, "temperature": 0}


async def stream():
    async with AsyncClient(sys.argv[1]) as client:
        return [chunk.text async for chunk in client.stream("Snow is", **options)]


with Client(sys.argv[1]) as client:
    texts = [chunk.text for chunk in client.stream("Snow is", **options)]
print(json.dumps([workers.OWNER, protos.OWNER, "".join(texts), "".join(asyncio.run(stream()))]))
"""


def test_its_version_and_ranges_are_the_main_packages():
    main, alone = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "client")
    )
    for field in ("version", "requires-python", "license"):
        assert alone[field] == main[field]
    needed = [r for r in main["dependencies"] if Requirement(r).name in ("grpcio", "protobuf")]
    assert alone["dependencies"] == needed


@pytest.mark.slow
def test_it_streams_beside_an_applications_own_packages(client, smollm, tokenizer, tmp_path):
    source = copy_source(tmp_path / "source")
    make(source, "client-wheel")
    (wheel,) = source.glob("dist/sliceway_client-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    sdk = [path for path in source.glob("sliceway/**/*") if path.is_file()]
    assert shipped == {str(path.relative_to(source)) for path in sdk}

    clean = Environment(tmp_path / "venv")
    clean.install(wheel)
    listed = json.loads(clean.pip("list", "--format", "json"))
    names = {package["name"].replace("_", "-") for package in listed}
    assert names - {"typing-extensions"} == {"sliceway-client", "grpcio", "protobuf"}  # grpcio's.

    application = tmp_path / "application"
    for package in ("workers", "protos"):
        (application / package).mkdir(parents=True)
        (application / package / "__init__.py").write_text("OWNER = 'application'\n")
    (application / "main.py").write_text(APPLICATION)
    printed = call(clean.python, "-E", "main.py", client.address, cwd=application)
    expected = tokenizer.decode(reference.greedy(smollm, tokenizer.encode("Snow is")))
    assert json.loads(printed) == ["application", "application", expected, expected]
