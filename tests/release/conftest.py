import pytest

from tests.release import checkpoints
from tests.release.facts import RELEASES


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    """The folder of each release's records."""
    return request.param


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    return checkpoints.write_all(tmp_path_factory.mktemp("release"))
