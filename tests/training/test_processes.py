"""Training in processes of its own: killed, and under torchrun."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from quotorch._torch import machine
from quotorch.runs.folder import Run
from tests.data_sets import TINY_NET, report_of, weights, write_features, write_images


def started(*line, ranks):
    """With as many threads as this process has, or one for each rank, so that the weights can be equal."""
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    environment = os.environ | {
        "OMP_NUM_THREADS": str(torch.get_num_threads() if ranks == 1 else 1),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    line = [sys.executable, *(launcher if ranks > 1 else []), *map(str, line)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, env=environment, text=True)


def launch(out, *options, ranks):
    return started("-m", "quotorch", "train", "--out", out, "--json", *options, ranks=ranks)


def finished(process):
    output = process.communicate()[0]
    assert process.returncode == 0
    return json.loads(output)


def kill_while_training(out, *options, ranks):
    doomed = launch(out, *options, ranks=ranks)
    while not Run(out).checkpoint.exists() and doomed.poll() is None:
        time.sleep(0.01)
    doomed.send_signal(signal.SIGKILL if ranks == 1 else signal.SIGTERM)  # torchrun passes that to its ranks
    doomed.communicate()
    assert Run(out).state() == "unfinished"


@pytest.mark.slow
def test_a_killed_process_resumes(features, tmp_path):
    options = [write_images(tmp_path / "images"), *TINY_NET, "--epochs", 15]
    kill_while_training("broken", *options, ranks=1)
    resumed = report_of("train", options[0], "--out", "broken", "--resume", "--workers", 1)
    assert resumed == report_of("train", *options, "--out", "unbroken")
    assert weights("broken") == weights("unbroken")


@pytest.fixture(scope="module")
def under_torchrun(tmp_path_factory):
    """A folder with three runs of two ranks. One start serves them all, as it takes longer than they do."""
    folder = tmp_path_factory.mktemp("ranks")
    images, features = str(write_images(folder / "images")), str(write_features(folder / "features.npz"))
    jobs = {
        "unbroken": (images, {"backbone": "convnet", "image_size": 16, "epochs": 15, "method": "episodic"}),
        "two-stream": (features, {"lr": 0.03, "epochs": 20, "method": "two-stream"}),
        "consistency": (features, {"lr": 0.03, "epochs": 20, "consistency": 0.01}),
    }
    (folder / "script.py").write_text(
        "import os, quotorch\n"
        "from quotorch._torch.machine import choose_machine, joining_ranks\n"
        f"os.chdir({str(folder)!r})\n"
        "with joining_ranks(choose_machine('cpu')):\n"
        f"    for out, (data, settings) in {jobs!r}.items():\n"
        "        quotorch.train(data, out, dim=8, device='cpu', progress=False, **settings)\n"
    )
    process = started(folder / "script.py", ranks=2)
    process.communicate()
    assert process.returncode == 0
    return folder


@pytest.mark.slow
def test_two_killed_ranks_resume(under_torchrun, tmp_path):
    images, unbroken, broken = under_torchrun / "images", under_torchrun / "unbroken", tmp_path / "broken"
    kill_while_training(
        broken, images, *TINY_NET, "--epochs", 15, "--method", "episodic", "--device", "cpu", ranks=2
    )
    resumed = finished(launch(broken, images, "--resume", "--workers", 1, "--device", "cpu", ranks=2))
    assert resumed == json.loads(Run(unbroken).scores.read_text())
    assert weights(broken) == weights(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["two-stream", "consistency"])
def test_two_ranks_learn(under_torchrun, method):
    assert Run(under_torchrun / method).summary().helped


@pytest.mark.slow
def test_the_process_group_ends_with_the_training(features, tmp_path):
    """Its threads end with it. One that lives on can abort the process as Python exits."""
    (tmp_path / "script.py").write_text(
        "import weakref, quotorch, torch\n"
        "groups, nca = [], quotorch.losses.NCALoss()\n"
        "def loss(*batch):\n"
        "    groups.append(weakref.ref(torch.distributed.group.WORLD))\n"
        "    return nca(*batch)\n"
        "quotorch.train('features.npz', 'run', loss=loss, dim=8, epochs=1, progress=False)\n"
        "if torch.distributed.is_initialized() or groups[0]() is not None:\n"
        "    raise SystemExit('the group lives on')\n"
    )
    process = started("script.py", ranks=2)
    process.communicate()
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("patched", "ranks", "kind", "workers"),
    [(False, 2, "cpu", 0), (True, 2, "cpu", 3), (False, 1, "cpu", 3), (False, 2, "cuda", 3)],
)
def test_an_old_python_forks_no_workers_beside_gloo(monkeypatch, recwarn, patched, ranks, kind, workers):
    monkeypatch.setattr(machine, "_FORKS_BESIDE_GLOO", patched)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: ranks)
    with machine.joining_ranks(machine.Machine(torch.device(kind), torch.float32, 3, False)) as joined:
        assert joined.workers == workers
    assert any("without workers" in str(warning.message) for warning in recwarn) == (workers == 0)
