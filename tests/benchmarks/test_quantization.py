"""The worked example, on a tiny GPT-2."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import quotorch as qt
from benchmarks import quantization
from tests.helpers import close


@pytest.fixture
def model():
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=128, n_layer=2, n_head=2, n_positions=16)).eval()
    for parameter in model.parameters():  # or the norms' scales and all biases would be trivial
        parameter.data += torch.randn_like(parameter) / 10
    return model


def test_a_rotation_leaves_the_outputs(model):
    tokens, turn = torch.randint(50, (2, 16)), qt.manifolds.SpecialOrthogonal().random(128, 128).data
    turned = quantization.rotated(model, turn)
    close(turned(tokens).logits, model(tokens).logits)
    assert not torch.allclose(turned.transformer.wte.weight, model.transformer.wte.weight, atol=0.1)


def test_four_bits_are_the_nearest_of_16_even_levels():
    rounded = quantization.to_four_bits(torch.tensor([[-2.0, -0.8, 3.2, 10.9, 28.0]]), 1)
    close(rounded, [[-2.0, 0.0, 4.0, 10.0, 28.0]])


def test_only_rounding_changes_the_outputs_and_it_leaves_16_levels(model, monkeypatch):
    tokens = torch.randint(50, (2, 16))
    weight = quantization.quantized(model, tokens, activations=True).transformer.h[0].mlp.c_fc.weight
    assert max(len(column.unique()) for column in weight.T) == 16
    monkeypatch.setattr(quantization, "to_four_bits", lambda x, _: x)
    close(quantization.quantized(model, tokens, activations=True)(tokens).logits, model(tokens).logits)
