"""Transformers models of a few thousand numbers. The library loads only when a test asks for one."""

import torch

IDS = torch.randint(3, 20, (16, 5), generator=torch.Generator().manual_seed(0))
_SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
_CONFIGS = {
    "bert": _SIZES | {"intermediate_size": 12, "max_position_embeddings": 16},
    "gpt2": _SIZES | _TOKENS | {"n_positions": 8},
    "llama": _SIZES | _TOKENS | {"intermediate_size": 12},
    "t5": _SIZES | {"d_kv": 4, "d_ff": 12, "decoder_start_token_id": 0},
}
_HEADS = {"bert": "SequenceClassification", "gpt2": "CausalLM", "llama": "CausalLM", "t5": "Seq2SeqLM"}


def auto_class(kind):
    import transformers

    return getattr(transformers, f"AutoModelFor{_HEADS[kind]}")


def config_of(kind):
    from transformers import AutoConfig

    return AutoConfig.for_model(kind, **_CONFIGS[kind])


def tiny(kind):
    torch.manual_seed(0)
    return auto_class(kind).from_config(config_of(kind)).eval()


@torch.no_grad()
def outputs(model):
    more = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=IDS, **more)[0]


def constrained(model):
    return {name: weight for name, weight in model.named_parameters() if hasattr(weight, "manifold")}


def manifolds(model):
    """Each constrained weight's manifold, and the shape of its matrices."""
    return {
        name: (repr(weight.manifold.base), weight.manifold.to_matrix(weight).shape)
        for name, weight in constrained(model).items()
    }


@torch.no_grad()
def disturb(model, part):
    """Change the parameters that have `part` in their names, as training would."""
    for name, weight in model.named_parameters():
        if part in name:
            noisy = weight + 0.3 * torch.randn_like(weight)
            weight.copy_(weight.manifold.projx(noisy) if hasattr(weight, "manifold") else noisy)
    return model
