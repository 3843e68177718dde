import urllib.error
import urllib.request

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

needs_cuda = pytest.mark.cuda


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("cuda: there is no GPU here")


def pytest_collection_modifyitems(items):
    """Start with the files that take longest, so that both workers end at about the same time."""
    items.sort(
        key=lambda item: item.path.name not in ("test_service.py", "test_processes.py", "test_refusals.py")
    )


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _own_feature_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUOTORCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def _offline_in_a_scratch_folder(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise urllib.error.URLError("offline")

    monkeypatch.setattr(urllib.request, "urlopen", refuse)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def features(tmp_path, monkeypatch):
    """A file of features in the current folder. Reports get no plots, which are slow and tested elsewhere."""
    from quotorch.runs import report
    from tests.data_sets import write_features

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "_tsne", lambda *_: (None, {}))
    monkeypatch.setattr(report, "_curves", lambda *_: "")
    return write_features(tmp_path / "features.npz")
