import asyncio

import pytest

from orchestrator.config.settings import Settings
from orchestrator.server import run_server
from workers.errors import CheckpointError


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_the_log_warns_of_random_weights(tmp_path, caplog, load_format):
    settings = Settings(load_format=load_format)
    with pytest.raises(CheckpointError, match=r"config\.json"):
        asyncio.run(run_server(str(tmp_path), settings, None, print, None, has_ports=False))
    assert ("The weights are random" in caplog.text) == (load_format == "dummy")
