"""Saving, loading, initializing, resizing and training under Transformers."""

import copy
import gc
import json
import pickle
import pickletools
from unittest import mock

import geoopt
import pytest
import torch
from torch import nn

import quotorch as qt
from quotorch.manifolds import Grassmann, Quotient, SpecialOrthogonal, Stiefel
from tests.helpers import close, drift
from tests.nn.tiny_models import IDS, auto_class, config_of, constrained, disturb, manifolds, outputs, tiny

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:.*moved far", "ignore:.*negative determinant", "ignore:.*pin_memory"
)

PATTERNS = {
    "bert": [("*.query.weight", Stiefel(retraction="polar"), 2), ("classifier.weight", Quotient(), None)],
    "gpt2": [
        ("*.c_attn.weight", SpecialOrthogonal(precision="mixed"), 3),
        ("*.wte.weight", Quotient(metric="euclidean"), None),
    ],
    "llama": [
        ("*.down_proj.weight", Grassmann(precision="mixed"), None),
        ("*.embed_tokens.weight", geoopt.Sphere(), None),
    ],
    "t5": [
        ("*.q.weight", Stiefel(precision="mixed"), None),
        ("shared.weight", geoopt.PoincareBall(c=0.5), None),
    ],
}


def with_constraints(kind):
    model = tiny(kind)
    if kind == "t5":
        model.shared.weight.data /= 10  # to lie within the ball
    for name, manifold, blocks in PATTERNS[kind]:
        qt.nn.constrain(model, copy.deepcopy(manifold), name=name, blocks=blocks)
    return model


def without_quotorch():
    """Load as a process does that has not imported it."""
    return mock.patch("quotorch.nn._huggingface.patches._has_record", return_value=False)


def reloaded(model, folder, loader=None, **options):
    model.save_pretrained(folder, max_shard_size="2KB")
    return (loader or type(model)).from_pretrained(folder, **options)


@pytest.mark.parametrize("manifold", [Quotient(), Stiefel(), geoopt.Sphere()], ids=str)
@pytest.mark.parametrize(("outputs_", "blocks"), [(4, None), (6, None), (12, 3)])
def test_gpt2s_conv1d_trains_as_the_linear_layer_that_it_stands_for(manifold, outputs_, blocks):
    from transformers.pytorch_utils import Conv1D

    linear, conv, x = nn.Linear(6, outputs_), Conv1D(outputs_, 6), torch.randn(5, 6)
    conv.load_state_dict({"weight": linear.weight.T, "bias": linear.bias})
    for layer in (linear, conv):
        optimizer = qt.optim.RiemannianAdam(
            qt.nn.constrain(layer, manifold, name="*weight", blocks=blocks).parameters(), 0.05
        )
        for _ in range(3):
            optimizer.zero_grad()
            layer(x).sin().sum().backward()
            optimizer.step()
    close(conv.weight.T, linear.weight)


def test_a_quotient_on_a_conv1d_that_widens_is_refused():
    from transformers.pytorch_utils import Conv1D

    for name in ("*weight", "weight"):
        with pytest.raises(ValueError, match=r"cannot widen.* 4 to 6"):
            qt.nn.constrain(Conv1D(6, 4), Quotient(), name=name)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", PATTERNS)
def test_a_saved_model_loads_as_a_stock_one_and_is_restored(kind, precision, tmp_path):
    model = with_constraints(kind).to(precision)
    with without_quotorch():
        stock = reloaded(model, tmp_path / "first")
    assert not constrained(stock)
    torch.testing.assert_close(qt.nn.restore(stock).state_dict(), model.state_dict(), rtol=0, atol=0)
    assert manifolds(stock) == manifolds(model)
    widened = reloaded(stock, tmp_path / "second", dtype=torch.float32)
    assert manifolds(widened) == manifolds(model)
    assert qt.verify.check_model(widened)
    if kind == "t5":
        assert widened.lm_head.weight is widened.shared.weight
        assert widened.encoder.block[0].layer[0].SelfAttention.q.weight.manifold.base.precision == "mixed"
        close(widened.shared.weight.manifold.base.c, 0.5)


@pytest.mark.parametrize("way", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_constraint_on_a_part_is_saved_with_or_without_the_head(way, tmp_path):
    from transformers import AutoModel

    model = way(tiny("gpt2"))
    qt.nn.constrain(model.transformer.h[1].attn.c_attn, Stiefel(), blocks=3)
    copied = way(model)
    qt.nn.constrain(copied.transformer.h[0].mlp.c_proj, Quotient())
    base = qt.nn.restore(reloaded(model, tmp_path / "head", AutoModel))
    assert list(constrained(base)) == ["h.1.attn.c_attn.weight"]
    again = qt.nn.restore(reloaded(copied.transformer, tmp_path / "base", auto_class("gpt2")))
    assert manifolds(again) == manifolds(copied)


def test_a_layer_that_is_added_to_a_copy_of_a_model_is_recorded(tmp_path):
    model = copy.deepcopy(tiny("bert"))
    model.bert.pooler.extra = qt.nn.QuotientLinear(8, 4)
    model.save_pretrained(tmp_path)
    record = json.loads((tmp_path / "config.json").read_text())["quotorch"]
    assert list(record["weights"]) == ["bert.pooler.extra.weight"]


def test_no_model_gets_wrappers_of_its_own_and_no_memory_is_searched(monkeypatch):
    monkeypatch.setattr(gc, "get_objects", None)
    model = copy.deepcopy(tiny("bert"))
    qt.nn.constrain(model.classifier, Stiefel())
    assert vars(model).keys() == vars(tiny("bert")).keys()
    named = {
        text for _, text, _ in pickletools.genops(pickle.dumps(model)) if str(text).startswith("quotorch")
    }
    assert named == {"quotorch.manifolds", "quotorch.nn"}


def test_a_tied_rotation_that_nothing_could_see_is_refused_at_the_save(tmp_path):
    model = tiny("gpt2")
    model.lm_head = qt.nn.rotate(nn.Linear(8, len(model.lm_head.weight), bias=False))
    model.lm_head.weight = model.transformer.wte.weight
    with pytest.raises(ValueError, match="is tied"):
        model.save_pretrained(tmp_path)


def test_a_class_that_takes_more_arguments_loads_its_scale(tmp_path):
    class Classifier(type(tiny("bert"))):
        def __init__(self, config, classes):
            super().__init__(config)
            self.classifier = qt.nn.StiefelLinear(8, classes, bias=True)

    model = disturb(Classifier(config_of("bert"), 2).eval(), "scale")
    loaded = reloaded(model, tmp_path, classes=2)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_a_rotation_is_refused_on_a_layer_that_its_model_ties_and_takes_no_constraint():
    model = qt.nn.rotate(tiny("gpt2"), name="*.c_fc.weight")
    with pytest.raises(ValueError, match="is tied"):
        qt.nn.rotate(model.lm_head)
    with pytest.raises(ValueError, match="frozen under a rotation"):
        qt.nn.constrain(model, Stiefel(), name="*.c_fc.weight")


def test_a_record_tells_only_of_the_model_as_it_is_saved(tmp_path):
    model = with_constraints("bert")
    twin, released = type(model)(model.config), qt.nn.release(model)
    assert b"quotorch" not in pickle.dumps(released)
    for plain in (twin, released, qt.nn.release(reloaded(model, tmp_path))):
        plain.save_pretrained(tmp_path)
        assert "quotorch" not in (tmp_path / "config.json").read_text()
    model.classifier = nn.Linear(8, 2)
    assert manifolds(qt.nn.restore(reloaded(model, tmp_path / "new"))) == manifolds(model)


class OwnSphere(geoopt.Sphere):
    pass


def test_what_cannot_be_restored_is_named_and_left_as_it_is(tmp_path):
    model = qt.nn.constrain(with_constraints("bert"), OwnSphere(), name="*.pooler.dense.weight")
    with without_quotorch():
        loaded = disturb(reloaded(model, tmp_path), "1.attention.self.query.weight")
    before = outputs(loaded)
    with pytest.warns(
        UserWarning, match=r"layer\.1\.attention\.self\.query\.weight and 1 more was not restored"
    ):
        qt.nn.restore(loaded)
    assert len(constrained(loaded)) == len(constrained(model)) - 2
    assert torch.equal(outputs(loaded), before)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quotorch": config["quotorch"] | {"format": 2}})
    )
    with pytest.raises(ValueError, match="newer quotorch"):
        qt.nn.restore(type(model).from_pretrained(tmp_path))


def with_scale_and_rotation():
    model = tiny("bert")
    model.bert.pooler.dense = qt.nn.StiefelLinear(8, 8, bias=True)
    return qt.nn.rotate(model, name="*.value.weight", blocks=2)


def test_a_scale_and_a_rotation_reach_those_who_load_without_quotorch(tmp_path):
    model = disturb(disturb(disturb(with_scale_and_rotation(), "scale"), "rotation"), "bias")
    with without_quotorch():
        stock = reloaded(model, tmp_path)
    close(outputs(stock), outputs(model))
    close(outputs(qt.nn.restore(stock)), outputs(model))
    assert manifolds(stock) == manifolds(model)
    assert torch.equal(stock.bert.pooler.dense.scale, model.bert.pooler.dense.scale)


def test_a_dispatched_model_keeps_its_outputs_through_restore(tmp_path):
    from accelerate import cpu_offload
    from accelerate.hooks import ModelHook, add_hook_to_module

    model = disturb(disturb(with_scale_and_rotation(), "scale"), "rotation")
    model.save_pretrained(tmp_path, True, model.state_dict())
    with without_quotorch():
        loaded = type(model).from_pretrained(tmp_path)
    cpu_offload(loaded.bert.encoder, torch.device("cpu"))
    add_hook_to_module(loaded.bert.pooler.dense, ModelHook())
    with pytest.warns(UserWarning, match="and 2 more was not restored.*device_map"):
        qt.nn.restore(loaded)
    close(outputs(loaded), outputs(model))


def test_what_is_changed_after_a_class_of_ones_own_was_built_is_saved_too(tmp_path):
    searcher = searcher_class("bert")
    model = searcher(config_of("bert"))
    model.classifier = disturb(qt.nn.StiefelLinear(8, 2, bias=True), "scale")
    qt.nn.constrain(model.head[0], Stiefel(precision="mixed"), blocks=2)
    loaded = reloaded(model, tmp_path)
    close(outputs(loaded), outputs(model))
    assert manifolds(qt.nn.restore(loaded)) == manifolds(model)


def test_our_layer_starts_rightly_beside_a_real_parameter_and_an_idle_initializer(tmp_path):
    from transformers import BertConfig, BertModel, PreTrainedModel

    class Searcher(PreTrainedModel):
        config_class, base_model_prefix = BertConfig, "bert"

        def __init__(self, config):
            super().__init__(config)
            self.bert = BertModel(config)
            self.mask = nn.Parameter(torch.Tensor(3).uniform_())  # as Wav2Vec2 has, never on the meta device
            self.head = qt.nn.StiefelLinear(8, 6, bias=True)
            self.post_init()

        def _init_weights(self, module):
            pass

    head = reloaded(tiny("bert"), tmp_path, Searcher).head
    assert (head.scale.tolist(), head.bias.tolist()) == ([1] * 6, [0] * 6)
    assert drift(head.weight) < 1e-6


def test_a_curvature_that_a_class_of_ones_own_builds_is_loaded_or_asked_for(tmp_path):
    plain = tiny("bert")

    class Curved(type(plain)):
        def __init__(self, config):
            super().__init__(config)
            self.table = nn.Embedding(5, 4)
            qt.nn.constrain(
                self.table.apply(lambda table: table.weight.data.div_(10)), geoopt.PoincareBall(c=0.5)
            )
            self.post_init()

    model = Curved(plain.config)
    table = qt.nn.restore(reloaded(model, tmp_path / "with")).table.weight
    close(table.manifold.base.c, 0.5)
    assert torch.equal(table, model.table.weight)
    with pytest.raises(ValueError, match=r"manifold of table\.weight has tensors of its own"):
        reloaded(plain, tmp_path / "without", Curved)


def searcher_class(kind):
    base = type(tiny(kind))

    class Searcher(base):
        def __init__(self, config):
            super().__init__(config)
            self.head = nn.ModuleList()
            self.head.extend([qt.nn.StiefelLinear(8, 6, bias=True), qt.nn.QuotientLinear(6, 4)])
            self.head.extend([qt.nn.StiefelConv2d(2, 3, 2), qt.nn.constrain(nn.Linear(4, 3), Stiefel())])
            self.turned = qt.nn.rotate(nn.Linear(3, 4))
            self.post_init()

    return Searcher


@pytest.mark.parametrize("kind", PATTERNS)
def test_our_layers_start_rightly_whether_the_checkpoint_has_them_or_not(kind, tmp_path):
    searcher = searcher_class(kind)
    for model in (searcher(config_of(kind)), reloaded(tiny(kind), tmp_path / "without", searcher)):
        assert max(drift(weight.flatten(1)) for weight in constrained(model.head).values()) < 1e-6
        assert torch.cat([model.head[0].scale, model.head[2].scale]).tolist() == [1] * 9
        assert not model.head[0].bias.any()
        assert torch.equal(model.turned.rotation[0], torch.eye(4))
        assert not model.turned.weight.requires_grad
    again = qt.nn.restore(reloaded(disturb(model, "head."), tmp_path / "with"))
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert manifolds(again) == manifolds(model)


def test_a_plain_checkpoint_of_our_layer_is_named_and_gets_a_scale_of_ones(tmp_path):
    plain = tiny("bert")

    class Classifier(type(plain)):
        def __init__(self, config):
            super().__init__(config)
            self.classifier = qt.nn.StiefelLinear(8, 2, bias=True)

    with pytest.warns(UserWarning, match=r"checkpoint's classifier\.weight is not on"):
        model = reloaded(plain, tmp_path, Classifier)
    assert torch.equal(outputs(model), outputs(plain))


@pytest.mark.parametrize("size", [14, 25])
@pytest.mark.parametrize(
    "manifold", [Stiefel(), Grassmann(), Quotient(), geoopt.Sphere(), geoopt.Lorentz()], ids=str
)
def test_a_resized_table_stays_tied_and_on_its_manifold(manifold, size):
    model = qt.nn.constrain(tiny("gpt2"), manifold, name="*.wte.weight")
    table = model.resize_token_embeddings(size).weight
    assert (len(table), table.manifold.base) == (size, manifold)
    assert table is model.lm_head.weight
    assert manifold.check_point_on_manifold(table.detach())


def test_a_constraint_that_resizing_loses_is_named():
    for kind, name, size in (("gpt2", "*.wte.weight", 5), ("llama", "lm_head.weight", 25)):
        model = qt.nn.constrain(tiny(kind), Quotient() if kind == "gpt2" else Stiefel(), name=name)
        with pytest.warns(UserWarning, match="constraint is lost"):
            model.resize_token_embeddings(size)
        assert not constrained(model)


OURS = (qt.optim.RiemannianAdam, {"lr": 0.01, "decoupled_weight_decay": True})


def trainer_of(model, folder, optimizer=OURS, **options):
    from transformers import Trainer, TrainingArguments

    labels = IDS[:, 0] % 2 if hasattr(model, "classifier") else IDS
    usual = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 4, "weight_decay": 0.1}
    arguments = TrainingArguments(
        folder, use_cpu=True, report_to="none", disable_tqdm=True, **usual | options
    )
    data = [{"input_ids": ids, "labels": label} for ids, label in zip(IDS, labels, strict=True)]
    return Trainer(model, arguments, train_dataset=data, optimizer_cls_and_kwargs=optimizer)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (
            lambda: with_constraints("gpt2"),
            {"gradient_checkpointing": True, "gradient_accumulation_steps": 2},
        ),
        (lambda: with_constraints("bert").bfloat16(), {"max_grad_norm": 0.01}),
        (with_scale_and_rotation, {"bf16": True}),
        (lambda: with_constraints("bert"), {"optimizer": None, "learning_rate": 0.01}),
    ],
    ids=["checkpointing and accumulation", "bfloat16 weights and clipping", "autocast", "its own AdamW"],
)
def test_trainer_resumes_to_the_weights_of_an_unbroken_run(build, options, tmp_path):
    model, start = build(), build()
    trainer = trainer_of(model, tmp_path, **options)
    trainer.train()
    assert [group["weight_decay"] for group in trainer.optimizer.param_groups] == [0.1, 0]
    assert qt.verify.check_model(model)
    assert not any(weight.equal(start.get_parameter(name)) for name, weight in constrained(model).items())
    checkpoint = tmp_path / "checkpoint-2"
    resumed = type(model).from_pretrained(checkpoint)
    trainer_of(resumed, tmp_path / "resumed", **options).train(resume_from_checkpoint=str(checkpoint))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_an_untied_head_that_would_lose_its_rotation_is_not_resized():
    model = disturb(qt.nn.rotate(tiny("llama"), name="lm_head.weight"), "rotation")
    before = outputs(model)
    with pytest.raises(ValueError, match="release"):
        model.resize_token_embeddings(25)
    assert len(model.resize_token_embeddings().weight) == 20
    plain = qt.nn.release(model)
    plain.resize_token_embeddings(25, mean_resizing=False)
    close(outputs(plain)[..., :20], before)


def test_a_padded_table_is_restored(tmp_path):
    model = qt.nn.constrain(tiny("bert"), qt.manifolds.Oblique(), name="*.word_embeddings.weight")
    assert manifolds(reloaded(model, tmp_path)) == manifolds(model)


def test_a_sphere_on_one_named_conv1d_keeps_the_side_that_old_checkpoints_have():
    from transformers.pytorch_utils import Conv1D

    close(qt.nn.constrain(Conv1D(6, 4), geoopt.Sphere()).weight.norm(dim=1), torch.ones(4))


def test_an_override_that_does_not_call_super_is_wrapped_too():
    class Own(type(tiny("bert"))):
        def __init__(self, config):
            super().__init__(config)
            self.classifier = qt.nn.StiefelLinear(8, 2)
            self.post_init()

        def initialize_weights(self):
            self.classifier.weight.data.normal_()

    assert drift(Own(config_of("bert")).classifier.weight) < 1e-6
