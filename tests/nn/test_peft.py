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
    base = qt.nn.constrain(with_our_layers(), Stiefel(), name="*.query.weight")
    model = disturb(adapted(base, ["query", "key", "classifier"]), "lora_B")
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
        lambda model: disturb(qt.nn.rotate(model, name="*.key.weight"), "rotation"),
    ],
    ids=["constraint", "rotation"],
)
def test_a_base_that_lacks_what_the_adapter_was_trained_with_is_refused(change, tmp_path):
    from peft import PeftModel

    model = disturb(adapted(change(tiny("bert")), ["query"]), "lora_B")
    model.save_pretrained(tmp_path)
    for base in (change(tiny("bert")), qt.nn.release(change(tiny("bert")))):
        close(outputs(PeftModel.from_pretrained(base, tmp_path)), outputs(model))
    with pytest.raises(ValueError, match="which this base lacks"):
        PeftModel.from_pretrained(tiny("bert"), tmp_path)


def with_a_scaled_classifier(model):
    model.classifier = qt.nn.StiefelLinear(8, 2, bias=True)
    return model


@pytest.mark.parametrize(
    "change", [with_a_scaled_classifier, lambda model: qt.nn.rotate(model, name="classifier.weight")]
)
def test_a_layer_in_modules_to_save_loads_whole_on_any_base(change, tmp_path):
    import safetensors.torch
    from peft import PeftModel

    model = disturb(adapted(change(tiny("bert")), ["query"], task_type="SEQ_CLS"), "modules_to_save")
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(change(tiny("bert")), tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    loaded = PeftModel.from_pretrained(tiny("bert"), tmp_path)
    close(outputs(loaded), outputs(model))
    assert sum("modules_to_save" in name for name in constrained(loaded)) == 1
    saved, x = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors"), torch.randn(3, 8)
    weight, bias = (saved[f"base_model.model.classifier.{name}"] for name in ("weight", "bias"))
    close(x @ weight.T + bias, model.base_model.model.classifier(x))


def test_a_change_that_an_adapter_would_lose_is_refused(tmp_path):
    model = adapted(qt.nn.rotate(tiny("bert"), name="*.value.weight"), ["query"])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="belongs to an adapter"):
        qt.nn.rotate(model, name="*.lora_A.*.weight")
    with pytest.raises(ValueError, match="base under an adapter"):
        qt.nn.rotate(model, name="*.query.weight")
    with pytest.raises(ValueError, match="base under an adapter"):
        qt.nn.constrain(model.base_model.model.bert.pooler.dense, Stiefel())
    with pytest.raises(ValueError, match="rotation trains, but is no part of the adapter"):
        model.requires_grad_().save_pretrained(tmp_path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not list(tmp_path.iterdir())


def test_a_rotation_that_is_restored_under_an_adapter_is_frozen_with_its_base(tmp_path):
    qt.nn.rotate(base := tiny("bert"), name="*.value.weight").save_pretrained(tmp_path)
    model = qt.nn.restore(adapted(type(base).from_pretrained(tmp_path), ["query"]))
    assert [weight.requires_grad for weight in constrained(model).values()] == [False, False]


@pytest.mark.parametrize("targets", [["pooler.dense"], ["classifier"], "all-linear"])
def test_a_start_that_rewrites_a_constrained_weight_is_refused(targets):
    model = with_our_layers()
    with pytest.raises(ValueError, match=r"rewrites the constrained weight.*release"):
        adapted(model, targets, init_lora_weights="pissa")
    torch.testing.assert_close(model.state_dict(), with_our_layers().state_dict(), rtol=0, atol=0)
    beside = adapted(with_our_layers(), ["query"], init_lora_weights="pissa")
    close(outputs(beside), outputs(with_our_layers()))


@pytest.mark.parametrize(
    "kind",
    ["AdaLora", "IA3", "LoHa", "LoKr", "OFT", "Vera", "FourierFT", "VBLoRA", "Road", "HRA", "Shira", "Miss"],
)
def test_an_adapter_on_a_scaled_layer_keeps_the_outputs_or_is_refused(kind):
    import peft

    options = {
        "AdaLora": {"total_step": 9},
        "IA3": {"feedforward_modules": []},
        "OFT": {"oft_block_size": 4},
        "FourierFT": {"n_frequency": 9, "init_weights": True},
        "VBLoRA": {"vector_length": 4},
        "Road": {"group_size": 4},
    }
    config = getattr(peft, f"{kind}Config")(target_modules=["pooler.dense"], **options.get(kind, {}))
    if kind in ("HRA", "Shira", "Miss"):
        with pytest.raises(ValueError, match="may skip the scale"):
            peft.get_peft_model(with_our_layers(), config)
    else:
        close(outputs(peft.get_peft_model(with_our_layers(), config)), outputs(with_our_layers()), 1e-4)


@pytest.mark.parametrize(
    ("targets", "options"),
    [(["pooler.dense"], {"use_dora": True}), ([], {"target_parameters": ["pooler.dense.weight"]})],
)
def test_a_lora_that_depends_on_the_stored_weight_is_refused(targets, options):
    with pytest.raises(ValueError, match="may skip the scale"):
        adapted(with_our_layers(), targets, **options)


def test_release_refuses_to_fold_a_scale_under_dora():
    model = adapted(tiny("bert"), ["pooler.dense"], use_dora=True)
    model.bert.pooler.dense.base_layer = with_our_layers().bert.pooler.dense
    with pytest.raises(ValueError, match="DoRA"):
        qt.nn.release(model)


def test_a_wrapped_method_takes_its_keywords():
    for base in (tiny("bert"), with_our_layers()):
        tuner = adapted(base, ["query"]).base_model
        tuner.peft_config["other"] = tuner.peft_config["default"]
        tuner.inject_adapter(model=tuner.model, adapter_name="other")
        assert any(".other." in name for name in tuner.state_dict())
