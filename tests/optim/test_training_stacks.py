import copy

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import quotorch as qt
from tests.helpers import OPTIMIZERS, close, model_drift, same_weights, small_batch, small_model, train

LOSS = qt.losses.NCALoss()


@pytest.fixture
def twins():
    model = small_model()
    return model, copy.deepcopy(model)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def sgd(model):
    return qt.optim.RiemannianSGD(model.parameters(), lr=0.1, momentum=0.9)


@pytest.mark.slow
def test_a_model_compiles_to_one_graph(twins):
    model, eager = twins
    train(torch.compile(model, fullgraph=True, backend="aot_eager"), sgd(model))
    same_weights(model, train(eager, sgd(eager)))


@pytest.mark.slow
@pytest.mark.parametrize("build", OPTIMIZERS)
def test_a_compiled_step_equals_eager(twins, build):
    for model in twins:
        model.double()
        optimizer = build(
            [{"params": model[:3].parameters()}, {"params": model[3:].parameters(), "lr": 0.01}]
        )
        if model is twins[0]:
            optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
        train(model, optimizer)
    same_weights(*twins, 1e-6)
    assert model_drift(twins[0]) < 1e-12


@pytest.mark.slow
def test_a_whole_training_step_compiles_with_inductor():
    layer = qt.nn.StiefelLinear(6, 3)
    eager, x = copy.deepcopy(layer), torch.randn(5, 6)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(x).sin().sum().backward()
        optimizer.step()

    # The option skips torch's trial builds for each vector instruction set, which test only the compiler.
    compiled = torch.compile(step, options={"cpp.vec_isa_ok": True})
    for model, run in [(layer, compiled), (eager, step)]:
        optimizer = sgd(model)
        for _ in range(3):
            run(model, optimizer)
    same_weights(layer, eager)


@pytest.mark.parametrize("fused", [None, True])
def test_autocast_with_a_grad_scaler(twins, device, fused):
    model, reference = (twin.to(device) for twin in twins)
    optimizer = qt.optim.RiemannianSGD(model.parameters(), lr=0.1, momentum=0.9, fused=fused)
    scaler = torch.amp.GradScaler(device.type, init_scale=256.0)
    for seed, overflow in [(0, 1.0), (9, torch.inf), (1, 1.0), (2, 1.0)]:
        inputs, labels = small_batch(seed=seed)
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            scaler.scale(LOSS(model(inputs.to(device)), labels) * overflow).backward()
            scaler.step(optimizer)  # under autocast, which the geometry must ignore
        scaler.update()
    assert scaler.get_scale() == 128
    assert model_drift(model) < 2e-6
    same_weights(model, train(reference, sgd(reference)), 2e-3)


@pytest.mark.parametrize("build", OPTIMIZERS)
def test_bfloat16_weights_train(build, device):
    model = small_model(dtype=torch.bfloat16, device=device)
    inputs, labels = small_batch()
    before = LOSS(model(inputs.to(device).bfloat16()), labels)
    optimizer = build(model.parameters())
    for _ in range(40):
        train(model, optimizer, steps=1)
    assert LOSS(model(inputs.to(device).bfloat16()), labels) < 0.9 * before
    assert model_drift(model) < 1e-2


def test_accumulated_and_clipped_gradients(twins):
    inputs, _ = small_batch()
    for model, parts in zip(twins, (1, 3), strict=True):
        for part in inputs.chunk(parts):
            model(part).square().sum().backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        sgd(model).step()
    same_weights(*twins)
    assert model_drift(twins[1]) < 2e-6


def three_batches():
    inputs, labels = map(torch.cat, zip(*(small_batch(seed=seed) for seed in range(3)), strict=True))
    return DataLoader(TensorDataset(inputs, labels), batch_size=12)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sgd", [sgd, lambda model: torch.optim.AdamW(model.parameters())], ids=["ours", "AdamW"]
)
def test_lightning_trains_and_resumes(twins, tmp_path, sgd):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return LOSS(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return sgd(self)

    def fit(model, epochs, **options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", default_root_dir=tmp_path, **quiet)
        trainer.fit(Module(model), three_batches(), **options)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model

    model, reference = twins
    fit(model, 1)
    optimizer = sgd(reference)
    train(train(reference, optimizer), optimizer)
    same_weights(fit(small_model(), 2, ckpt_path=tmp_path / "last.ckpt"), reference)
    assert model_drift(reference) < 2e-6


@pytest.mark.slow
def test_lightning_resumes_our_sampler_at_its_epoch(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(batch.tolist())
            return self.weight.square()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def seen(epochs, **options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer, module = lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet), Module()
        sampler = qt.samplers.ClassBalancedSampler(
            torch.arange(24) % 4, classes_per_batch=2, samples_per_class=3
        )
        trainer.fit(module, torch.utils.data.DataLoader(range(24), batch_sampler=sampler), **options)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.seen

    whole = seen(4)
    assert seen(2) + seen(4, ckpt_path=tmp_path / "last.ckpt") == whole
    assert whole[:4] != whole[4:8]


@pytest.mark.slow
def test_accelerate_trains_and_loads_an_empty_model(twins, tmp_path):
    import accelerate

    model, reference = twins
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.save_model(model, tmp_path)
    with accelerate.init_empty_weights():
        model = small_model()
    accelerate.load_checkpoint_in_model(model, str(tmp_path), device_map={"": "cpu"})
    model, optimizer, batches = accelerator.prepare(model, sgd(model), three_batches())
    for inputs, labels in batches:
        optimizer.zero_grad()
        accelerator.backward(LOSS(model(inputs), labels))
        optimizer.step()
    same_weights(model, train(reference, sgd(reference)))
    close(model_drift(model), 0.0, 2e-6)
