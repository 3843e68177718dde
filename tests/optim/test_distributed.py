"""Two gloo processes on loopback. They start once, run every case, and leave their results in files."""

import os
import sys
import warnings

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import quotorch as qt
from tests.helpers import close, drift, model_drift, same_weights, small_batch, small_model
from tests.nn.tiny_models import auto_class, disturb, outputs, tiny

pytestmark = pytest.mark.slow

LOSS = qt.losses.TripletLoss(margin=1.0, mining="all")
SHARES = [slice(0, 7), slice(7, 12)]  # unequal on purpose


def seeded_model():
    torch.manual_seed(0)
    return small_model(dtype=torch.float64)


def sgd(model):
    return qt.optim.RiemannianSGD(model.parameters(), lr=0.1, momentum=0.9)


def fit(model, optimizer, share=slice(None), steps=range(4)):
    for step in steps:
        inputs, labels = small_batch(seed=step)
        optimizer.zero_grad()
        qt.losses.GatheredLoss(LOSS)(model(inputs[share].double()), labels[share]).backward()
        optimizer.step()
    return model


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    fully_shard(model[5], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def gathered(model):
    return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}


def under_ddp(rank, _):
    torch.manual_seed(rank)  # DDP must spread the first rank's start
    model = DistributedDataParallel(small_model(dtype=torch.float64))
    return fit(model, sgd(model), SHARES[rank]).module.state_dict()


def under_zero(rank, _):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(seeded_model())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), qt.optim.RiemannianSGD, lr=0.1, momentum=0.9)
    return fit(model, optimizer, SHARES[rank]).module.state_dict()


def under_fsdp(rank, _):
    model = sharded(seeded_model())
    return gathered(fit(model, sgd(model), SHARES[rank]))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


def adamw_under_zero(rank, _):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(seeded_model())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01, eps=1e-4)
    return fit(model, optimizer, SHARES[rank]).module.state_dict()


def adamw_under_fsdp(rank, _):
    model = sharded(seeded_model())
    return gathered(fit(model, adamw(model), SHARES[rank]))


def resumed_under_fsdp(rank, folder):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model = sharded(seeded_model())
    optimizer = sgd(model)
    fit(model, optimizer, SHARES[rank], range(2))
    checkpoint.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder / "checkpoint")

    model = sharded(small_model(dtype=torch.float64, device="meta")).to_empty(device="cpu")
    optimizer = sgd(model)
    state = dict(enumerate(get_state_dict(model, optimizer)))
    checkpoint.load(state, checkpoint_id=folder / "checkpoint")
    set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    return gathered(fit(model, optimizer, SHARES[rank], range(2, 4)))


def initialized_under_fsdp(rank, _):
    torch.manual_seed(rank)
    model = sharded(small_model(dtype=torch.float64, device="meta")).to_empty(device="cpu")
    for layer in model:
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    qt.nn.constrain(model[0], qt.manifolds.Stiefel())
    start = gathered(model)
    return start, gathered(fit(model, qt.optim.RiemannianAdam(model.parameters()), SHARES[rank]))


def averaged_under_fsdp(rank, _):
    model = seeded_model()
    model.append(torch.nn.Linear(3, 3, dtype=torch.float64)).append(
        qt.nn.StiefelLinear(3, 3, dtype=torch.float64)
    )
    average = torch.optim.swa_utils.AveragedModel(model, avg_fn=qt.optim.averaging_fn(model))
    sharded(average.module)
    optimizer = sgd(sharded(model))
    for step in range(3):
        average.update_parameters(fit(model, optimizer, SHARES[rank], [step]))
    return gathered(average.module)


def saved_by_one_rank(rank, folder):
    """As `Trainer` does. The other rank has gone on, so a collective would fail or hang."""
    from peft import LoraConfig, get_peft_model
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    for name in ("whole", "adapter"):
        model = scaled_bert()
        if name == "adapter":
            model = get_peft_model(
                model, LoraConfig(target_modules=["query"], modules_to_save=["classifier"])
            )
        state = gathered(fully_shard(model, mesh=mesh))
        if rank == 0:
            model.save_pretrained(folder / name, state_dict=state)
    return str(folder)


def scaled_bert():
    model = tiny("bert")
    model.classifier, model.bert.pooler.dense = (qt.nn.StiefelLinear(8, width, bias=True) for width in (2, 8))
    return disturb(model, "scale")


def batches(*_):
    return list(qt.samplers.ClassBalancedSampler(torch.arange(64) % 8, classes_per_batch=2))


CASES = [
    under_ddp,
    under_zero,
    under_fsdp,
    adamw_under_zero,
    adamw_under_fsdp,
    resumed_under_fsdp,
    initialized_under_fsdp,
    averaged_under_fsdp,
    saved_by_one_rank,
    batches,
]


def work(rank, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    warnings.filterwarnings("error", message=".*manifold", category=UserWarning)
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save({case.__name__: case(rank, folder) for case in CASES}, folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(work, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def model_of(state):
    model = seeded_model()
    model.load_state_dict(state)
    return model


@pytest.mark.parametrize(
    "case",
    ["under_ddp", "under_zero", "under_fsdp", "resumed_under_fsdp", "adamw_under_zero", "adamw_under_fsdp"],
)
def test_two_ranks_are_bit_equal_and_train_as_one_process_on_the_joined_batch(ranks, case):
    first, second = (rank[case] for rank in ranks)
    assert all(torch.equal(first[name], second[name]) for name in first)
    alone = seeded_model()
    same_weights(model_of(first), fit(alone, (adamw if "adamw" in case else sgd)(alone)), 1e-10)
    assert model_drift(model_of(first)) < 1e-12


def test_a_sharded_model_starts_and_stays_on_its_manifolds(ranks):
    start, end = map(model_of, ranks[0]["initialized_under_fsdp"])
    close([model_drift(start), model_drift(end)], [0.0, 0.0], 1e-12)
    assert not torch.equal(start[5].weight, end[5].weight)


def test_ranks_get_disjoint_batches_that_cover_the_data(ranks):
    first, second = ([index for batch in rank["batches"] for index in batch] for rank in ranks)
    assert len(first) == len(second)
    assert sorted(first + second) == list(range(64))


def test_a_sharded_average_keeps_each_weight_as_it_is_constrained_or_plain(ranks):
    state = ranks[1]["averaged_under_fsdp"]
    assert drift(state["8.weight"]) < 1e-12 < 0.1 < drift(state["7.weight"])


def test_one_rank_alone_saves_a_sharded_model_or_adapter_with_its_scale(ranks):
    from peft import PeftModel

    folder, model = ranks[0]["saved_by_one_rank"], scaled_bert()
    whole = auto_class("bert").from_pretrained(f"{folder}/whole")
    close(whole.classifier.scale, model.classifier.scale)
    close(outputs(whole), outputs(model))
    close(outputs(PeftModel.from_pretrained(whole, f"{folder}/adapter")), outputs(model))
