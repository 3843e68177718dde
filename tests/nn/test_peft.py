"""LoRA beside our layers, on them, and with constrained factors."""

import copy

import pytest
import torch

import quotorch as qt
from quotorch.manifolds import Quotient, Stiefel
from tests.helpers import close, drift
from tests.nn.tiny_models import IDS, constrained, disturb, manifolds, outputs, tiny

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*moved far")


def adapted(model, targets, **options):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=targets, **options))


def with_our_layers():
    model = tiny("bert")
    model.bert.pooler.dense = disturb(qt.nn.StiefelLinear(8, 8, bias=True), "scale")
    return qt.nn.constrain(model, Quotient(), name="classifier.weight")


@pytest.mark.parametrize("task", [None, "SEQ_CLS"])
def test_lora_with_constrained_factors_trains_saves_and_is_restored(task, tmp_path):
    from peft import PeftModel

    with_our_layers().save_pretrained(tmp_path / "base")
    stock = type(tiny("bert"))
    base = qt.nn.restore(stock.from_pretrained(tmp_path / "base"))
    model = adapted(base, ["query", "pooler.dense"], modules_to_save=["classifier"], task_type=task)
    qt.nn.constrain(model, Stiefel(), name="*.lora_A.*.weight")
    before, optimizer = outputs(model), qt.optim.RiemannianAdam(model.parameters(), lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        model(input_ids=IDS, labels=IDS[:, 0] % 2).loss.backward()
        optimizer.step()
    assert (outputs(model) - before).abs().max() > 0.01
    assert [drift(weight) < 1e-6 for name, weight in constrained(model).items() if "lora" in name] == [
        True
    ] * 3

    model.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(stock.from_pretrained(tmp_path / "base"), tmp_path / "adapter", "mine")
    close(outputs(loaded), outputs(model))
    close(outputs(qt.nn.restore(loaded)), outputs(model))
    assert manifolds(loaded) == {
        name.replace("default", "mine"): one for name, one in manifolds(model).items()
    }


@pytest.mark.parametrize("target", ["pooler.dense", "value"], ids=["scale", "rotation"])
def test_a_merge_that_would_change_the_outputs_is_refused_and_release_allows_it(target):
    model = disturb(qt.nn.rotate(with_our_layers(), name="*.value.weight"), "rotation")
    model = copy.deepcopy(disturb(adapted(model, ["query", target]), "lora_B"))
    before = copy.deepcopy(model.state_dict())
    last = [layer for layer in model.modules() if "base_layer" in dict(layer.named_children())][-1]
    for merge in (model.merge_and_unload, model.merge_adapter, last.merge):
        with pytest.raises(ValueError, match="release"):
            merge()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    close(outputs(qt.nn.release(model).merge_and_unload()), outputs(model))


def test_a_merge_keeps_the_outputs_and_names_the_constraints_that_it_drops():
    model = disturb(adapted(with_our_layers(), ["query", "key", "classifier"]), "lora_B")
    qt.nn.constrain(model, Stiefel(), name="*.query.weight")
    expected = outputs(model)
    with pytest.warns(UserWarning, match=r"merging took .*query.* and 1 more off"):
        merged = model.merge_and_unload()
    close(outputs(merged), expected)
    assert list(constrained(merged)) == ["bert.pooler.dense.weight", "classifier.weight"]


def test_a_pattern_reaches_the_copy_of_a_layer_that_peft_trains():
    model = adapted(tiny("bert"), ["query"], modules_to_save=["classifier"])
    qt.nn.constrain(model, Stiefel(), name="*.classifier.weight")
    assert [weight.requires_grad for weight in constrained(model).values()] == [False, True]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: qt.nn.constrain(model, Stiefel(), name="*.key.weight"),
        lambda model: qt.nn.rotate(model, name="*.key.weight"),
        lambda model: qt.nn.rotate(model, name="classifier.weight"),
    ],
    ids=["constraint", "rotation", "rotation that the adapter trains"],
)
def test_restore_says_when_the_base_lacks_what_the_adapter_was_trained_with(change, tmp_path):
    from peft import PeftModel

    model = disturb(adapted(change(tiny("bert")), ["query"], task_type="SEQ_CLS"), "default.rotation")
    model.save_pretrained(tmp_path)
    close(outputs(qt.nn.restore(PeftModel.from_pretrained(change(tiny("bert")), tmp_path))), outputs(model))
    with pytest.warns(UserWarning, match="which this base lacks|unexpected adapter keys") as said:
        qt.nn.restore(PeftModel.from_pretrained(tiny("bert"), tmp_path))
    assert "which this base lacks" in str(said[-1].message)


def test_a_rotation_that_an_adapter_would_lose_is_named(tmp_path):
    model = adapted(tiny("bert"), ["query"])
    with pytest.raises(ValueError, match="belongs to an adapter"):
        qt.nn.rotate(model, name="*.lora_A.*.weight")
    qt.nn.rotate(model, name="*.query.weight")
    with pytest.warns(UserWarning, match="rotation trains, but is no part of the adapter"):
        model.save_pretrained(tmp_path)


def test_a_rotation_that_is_restored_under_an_adapter_is_frozen_with_its_base(tmp_path):
    qt.nn.rotate(base := tiny("bert"), name="*.value.weight").save_pretrained(tmp_path)
    model = qt.nn.restore(adapted(type(base).from_pretrained(tmp_path), ["query"]))
    assert [weight.requires_grad for weight in constrained(model).values()] == [False, False]


def test_a_start_that_subtracts_the_adapter_from_a_scaled_weight_is_named():
    with pytest.warns(UserWarning, match=r"pooler\.dense\.weight, which changes the outputs.*release"):
        adapted(with_our_layers(), ["pooler.dense"], init_lora_weights="pissa")
    beside = adapted(with_our_layers(), ["query"], init_lora_weights="pissa")
    close(outputs(beside), outputs(with_our_layers()))


def test_release_refuses_to_fold_a_scale_under_dora():
    with pytest.raises(ValueError, match="DoRA"):
        qt.nn.release(adapted(with_our_layers(), ["pooler.dense"], use_dora=True))


def test_a_wrapped_method_takes_its_keywords():
    for base in (tiny("bert"), with_our_layers()):
        tuner = adapted(base, ["query"]).base_model
        tuner.peft_config["other"] = tuner.peft_config["default"]
        tuner.inject_adapter(model=tuner.model, adapter_name="other")
        assert any(".other." in name for name in tuner.state_dict())
