"""What is loaded when, and the import paths that users' programs and pickles name."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import quotorch as qt
from quotorch._util.old_formats import MOVED
from tests.data_sets import QUICK


def printed(script):
    result = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True)
    assert result.stderr == ""
    return result.stdout.splitlines()[-1]


def test_help_and_the_settings_load_nothing_heavy():
    script = """
import sys
from quotorch.cli import main
from quotorch.training.settings import Settings
for command in ([], *([name] for name in main.commands)):
    main([*command, "--help"], standalone_mode=False)
Settings.of({"method": "episodic", "ways": 3}).for_method()
print({"torch", "numpy", "sklearn", "matplotlib", "PIL", "fastapi"} & set(sys.modules))
"""
    assert printed(script) == "set()"


@pytest.mark.slow
def test_a_search_with_the_learners_model_starts_without_geoopt(features):
    qt.train(features, "run", dim=4, progress=False)
    script = f"""
import sys
from quotorch.cli import main
main(["search", "run", "{features.name}", "{features.name}", "--quiet"], standalone_mode=False)
print({{"geoopt", "sklearn"}} & set(sys.modules))
"""
    assert printed(script) == "set()"


def test_an_open_index_reads_its_run_no_more(features):
    qt.train(features, "run", **QUICK | {"epochs": 1})
    index = qt.search.Index("run", features, progress=False)
    shutil.rmtree("run")
    (found,) = index.search(np.load(features)["features"][7], k=1)
    assert found["matches"][0]["id"] == "7"


@pytest.mark.slow
def test_the_library_is_silent_and_light_and_keeps_a_constraint_under_a_plain_optimizer():
    script = """
import sys, torch, quotorch as qt
layer = qt.nn.StiefelLinear(4, 2)
assert "quotorch.optim" not in sys.modules
layer.weight.grad = torch.ones(2, 4)
torch.optim.SGD(layer.parameters(), lr=1).step()
assert torch.allclose(layer.weight @ layer.weight.T, torch.eye(2), atol=1e-5)
qt.evaluation, qt.losses, qt.optim, qt.samplers, qt.verify
print({"sklearn", "matplotlib", "torchvision", "PIL", "fastapi", "click", "timm"} & set(sys.modules))
"""
    assert printed(script) == "set()"


def test_each_class_that_moved_is_found_by_its_old_path():
    for old, homes in MOVED.items():
        for name in homes:
            assert callable(pickle.loads(f"cquotorch.{old}\n{name}\n.".encode()))
        assert not hasattr(sys.modules[f"quotorch.{old}"], "no_such_name")


def test_a_model_that_was_pickled_under_the_old_paths_loads(features):
    qt.train(features, "run", **QUICK | {"epochs": 1})
    model, inputs = qt.load("run"), torch.randn(3, 24)
    old = pickle.dumps(model, protocol=2).replace(b"quotorch.models.embedder", b"quotorch.training.model")
    assert b"quotorch.training.model\nEmbedder" in old
    assert torch.equal(pickle.loads(old).embed(inputs), model.embed(inputs))


def test_every_public_class_is_pickled_under_its_public_name():
    for package in (
        qt,
        qt.evaluation,
        qt.losses,
        qt.manifolds,
        qt.nn,
        qt.optim,
        qt.samplers,
        qt.search,
        qt.verify,
    ):
        classes = [getattr(package, name) for name in package.__all__]
        assert {one.__module__ for one in classes if isinstance(one, type)} == {package.__name__}


@pytest.mark.slow
def test_no_module_is_hooked_before_a_constraint_and_a_library_may_come_later(tmp_path):
    script = f"""
import warnings, torch, quotorch as qt
from torch.nn.modules import module
qt.nn.constrain, qt.optim
assert not module._global_module_registration_hooks and not module._global_parameter_registration_hooks
layer = qt.nn.QuotientLinear(8, 2)
warnings.simplefilter("ignore")
from tests.nn.tiny_models import tiny
from transformers.utils import logging
logging.disable_progress_bar()
model = tiny("bert")
model.classifier = layer
model.save_pretrained({str(tmp_path)!r})
print(list(type(model.config).from_pretrained({str(tmp_path)!r}).quotorch["weights"]))
"""
    assert printed(script) == "['classifier.weight']"
