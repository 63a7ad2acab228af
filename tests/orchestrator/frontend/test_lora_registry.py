import asyncio
import threading

import pytest

from orchestrator.config.settings import Settings, UsageError
from orchestrator.frontend.lora_registry import AdapterRegistry, open_registry
from orchestrator.planning.model import inspect_model
from sliceway import SlicewayError
from tests.support import hub
from tests.support.range_server import RangeServer
from tests.support.s3 import cloudless, set_variables
from workers.errors import CheckpointError
from workers.loading.adapters import Adapter


def opened(base, *entries):
    settings = Settings(lora_modules=entries)
    return asyncio.run(open_registry("base", inspect_model(str(base), settings), settings))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["folder"], "entry 1 has no name"),
        (["a=b", "https://me:hunter2@host/a?b=c"], "entry 2 has no name"),
        (['{"name": "https://me:hunter2@host/a", "path": "b"}'], "cannot be a URL"),
        (['{"name": "a", "url": "https://me:hunter2@host/a"}'], "entry 1 is not JSON of"),
        (["a\nb=c"], r"'a\\nb' cannot name an adapter"),
        (["=c"], "'' cannot name an adapter"),
        (["a="], "'a' needs a path"),
        (["a=b", '{"name": "a", "path": "c"}'], "'a' is given twice"),
        (["base=b"], "'base' is the served model's name"),
        (["a=/nowhere"], "the adapter 'a': the folder /nowhere does not exist"),
        (["a=http://me:hunter2@127.0.0.1/a"], "the adapter 'a': give http://127.0.0.1/a without"),
    ],
)
def test_a_bad_entry_is_named_and_no_password_is_shown(tiny, entries, message):
    with pytest.raises((UsageError, CheckpointError), match=message) as failure:
        opened(tiny(), *entries)
    assert "hunter2" not in str(failure.value)


def test_the_hub_and_a_bucket_give_what_the_folder_does(tiny, lora, tmp_path, monkeypatch):
    folder = lora(tiny(), "stabilized")
    with hub.gated_hub(folder) as (url, _), RangeServer(folder.parent) as bucket:
        set_variables(monkeypatch, cloudless(tmp_path, bucket.url))
        hub.point_at(url, tmp_path, monkeypatch)
        places = [folder, f"hf://{hub.NAME}", hub.NAME, f"s3://{folder.name}"]
        registry = opened(tiny(), *(f"a{n}={place}" for n, place in enumerate(places)))
    digests = [adapter.digest for adapter in registry.by_name.values()]
    assert digests == digests[:1] * 4


def test_a_load_that_is_stuck_changes_nothing_and_holds_up_only_its_name():
    unstuck = threading.Event()

    def read(path):
        if path == "stuck":
            unstuck.wait(30)
        return Adapter(path, 1, {})

    async def scenario():
        registry = AdapterRegistry("base", read, timeout=1)
        await registry.load("a", "old")
        late = asyncio.create_task(registry.load("a", "stuck", replace=True))
        left = asyncio.create_task(registry.load("b", "stuck"))
        await asyncio.sleep(0)
        with pytest.raises(SlicewayError, match="ABORTED"):
            await registry.load("a", "new", replace=True)
        with pytest.raises(SlicewayError, match="ABORTED"):
            registry.unload("a")
        await registry.load("c", "other")
        left.cancel()
        with pytest.raises(SlicewayError, match=r"DEADLINE_EXCEEDED.*'a' took more than 1 s"):
            await late
        unstuck.set()
        await registry.load("b", "new")
        return {name: adapter.digest for name, adapter in registry.by_name.items()}

    assert asyncio.run(scenario()) == {"a": "old", "b": "new", "c": "other"}
