"""Learn a rotation of distilgpt2's residual stream that lowers the error of 4-bit quantization.

As in SpinQuant (Liu et al., 2024), the rotation is folded into the weights, so the unquantized model is
unchanged. SpinQuant learns it through the language model's loss. Here it lowers the fourth moments of what is
quantized, which a CPU can afford. The text is Python's own reference manual, from the standard library.

- The norms' scales are folded into the layers that read the stream, and those that write it are made to give
  outputs of mean zero. Each LayerNorm is then an RMSNorm, which commutes with a rotation.
- One 768×768 rotation is learned from the table's random one, in 150 steps at each of three rates, on those
  readers' inputs and weights. That takes a few minutes, and `--keep` names the file that keeps it. SpinQuant
  rotates the attention's values too.
- The blocks' weights are rounded to 4 bits in groups of 128, and optionally each token that they read from
  the stream. Inputs are centred first: each layer's mean input goes through its bias, unrounded. Centring
  hurts unrotated activations, so the unrotated model is shown both ways.
- 2,048 tokens serve to learn from and to choose the rate, and 6,144 from other paragraphs to test on. The
  groups, the centring and the rule for the rate were settled after seeing test scores.

docs/quantization.md has the perplexities. `time` gives the time to the same loss, gradients included, with
the optimizers taking turns. All have the same start, batches and step length. geoopt's default retracts by
another curve, and needs fewer steps here. On 2 cores of a shared AMD EPYC with bfloat16 instructions:

    optimizer                          steps   seconds
    quotorch, precision="mixed"          150       3.5
    quotorch                             150       5.3
    geoopt's Stiefel(canonical=False)    150       9.4
    geoopt's Stiefel()                    90       7.9
"""

import copy
import math
import time
from pathlib import Path
from pydoc_data.topics import topics

import click
import geoopt
import torch
from torch import nn
from torch.nn.functional import normalize
from transformers import AutoModelForCausalLM, AutoTokenizer

import quotorch as qt

MODEL = "distilbert/distilgpt2"
GROUP = 128  # weights of one output that share a scale
RATES, STEPS, ROWS = (0.03, 0.1, 0.3), 150, 512


def readers(model):
    """Each layer that reads the residual stream, as (block, the name of its norm, layer)."""
    return [
        (block, *pair)
        for block in model.transformer.h
        for pair in (("ln_1", block.attn.c_attn), ("ln_2", block.mlp.c_fc))
    ]


def writers(model):
    return [layer for block in model.transformer.h for layer in (block.attn.c_proj, block.mlp.c_proj)]


@torch.no_grad()
def rotated(original, rotation):
    """The same function with a rotated residual stream.

    Once the writers centre their outputs and the readers hold the norms' scales, a LayerNorm is an RMSNorm,
    which commutes with a rotation.
    """
    model, width = copy.deepcopy(original), len(rotation)
    body, centred = model.transformer, rotation - rotation.mean(0)
    head = nn.Linear(width, len(body.wte.weight))
    head.weight.copy_(original.lm_head.weight * body.ln_f.weight @ rotation)
    head.bias.copy_(original.lm_head.weight @ body.ln_f.bias)
    model.lm_head, body.ln_f = head, nn.RMSNorm(width, body.ln_f.eps, elementwise_affine=False)
    for block, name, layer in readers(model):
        norm = getattr(block, name)
        layer.bias += norm.bias @ layer.weight
        layer.weight.copy_(rotation.T * norm.weight @ layer.weight)
        setattr(block, name, nn.RMSNorm(width, norm.eps, elementwise_affine=False))
    for tensor in (
        body.wte.weight,
        body.wpe.weight,
        *(one for layer in writers(model) for one in layer.parameters()),
    ):
        tensor.copy_(tensor @ centred)
    return model


def to_four_bits(x, dim):
    low, high = x.amin(dim, keepdim=True), x.amax(dim, keepdim=True)
    step = (high - low).clamp_min(1e-12) / 15
    return ((x - low) / step).round() * step + low


@torch.no_grad()
def inputs_of(layers, model, batches):
    seen = {layer: [] for layer in layers}
    hooks = [layer.register_forward_pre_hook(lambda one, x: seen[one].append(x[0][0])) for layer in layers]
    for batch in batches:
        model.transformer(batch[None])
    for hook in hooks:
        hook.remove()
    return {layer: torch.cat(parts) for layer, parts in seen.items()}


@torch.no_grad()
def quantized(original, training, *, activations, centred=True):
    """The blocks' weights by group and, if asked, what they read from the residual stream by token.

    If `centred`, each layer's mean input goes through its bias, unrounded.
    """
    model = copy.deepcopy(original)
    reading = [layer for _, _, layer in readers(model)]
    for layer, inputs in inputs_of([*reading, *writers(model)], model, training).items():
        mean = inputs.mean(0) * centred
        layer.bias += mean @ layer.weight
        layer.weight.copy_(to_four_bits(layer.weight.unflatten(0, (-1, GROUP)), 1).flatten(0, 1))
        layer.register_forward_pre_hook(lambda _, x, mean=mean: x[0] - mean)
        if activations and layer in reading:
            layer.register_forward_pre_hook(lambda _, x: to_four_bits(x[0], -1))
    return model


@torch.no_grad()
def vectors_to_flatten(model, batches):
    """What the rotation turns and 4 bits then round: the readers' centred inputs and their weights."""
    plain = rotated(model, torch.eye(model.config.n_embd))
    seen = inputs_of([layer for _, _, layer in readers(plain)], plain, batches)
    parts = ([x - x.mean(0) for x in seen.values()], [layer.weight.T for layer in seen])
    return [normalize(torch.cat(part)) * math.sqrt(model.config.n_embd) for part in parts]


def fourth_moment(vectors, rotation):
    return (vectors @ rotation).square().square().mean()


def learning(kind, manifold, start, vectors, rate):
    """After every tenth step: the rotation, the seconds so far, and the loss on fixed vectors."""
    rotation = geoopt.ManifoldParameter(start.clone(), manifold=manifold)
    optimizer, seconds = kind([rotation], lr=rate, momentum=0.9), 0.0
    random = torch.Generator().manual_seed(0)

    def batch(count):
        return torch.cat([part[torch.randint(len(part), (count,), generator=random)] for part in vectors])

    fixed = batch(2048)
    for step in range(1, STEPS + 1):
        started = time.perf_counter()
        optimizer.zero_grad()
        fourth_moment(batch(ROWS // 2), rotation).backward()
        optimizer.step()
        seconds += time.perf_counter() - started
        if step % 10 == 0:
            yield rotation.detach(), seconds, float(fourth_moment(fixed, rotation.detach()))


def texts():
    """Windows of 256 tokens: 8 to learn from and 24 to test on, from different paragraphs."""
    paragraphs = list(
        dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    )
    prose, tokenizer = [part for part in paragraphs if len(part) > 200], AutoTokenizer.from_pretrained(MODEL)
    halves = (tokenizer("\n\n".join(prose[first::2]), verbose=False).input_ids for first in (0, 1))
    return [
        torch.tensor(half[: 256 * count]).view(count, 256)
        for half, count in zip(halves, (8, 24), strict=True)
    ]


@torch.no_grad()
def perplexity(model, batches):
    return math.exp(
        sum(float(model(batch[None], labels=batch[None]).loss) for batch in batches) / len(batches)
    )


def _ours(start, vectors, rate, precision="full"):
    manifold = qt.manifolds.SpecialOrthogonal(precision=precision)
    return learning(qt.optim.RiemannianSGD, manifold, start, vectors, rate)


def _best_on_training_text(model, training, start, vectors):
    tries = {rate: list(_ours(start, vectors, rate))[-1][0] for rate in RATES}
    scores = {
        rate: perplexity(quantized(rotated(model, turn), training, activations=True), training)
        for rate, turn in tries.items()
    }
    print("perplexity on the training text, by rate:", scores)
    rate = min(scores, key=scores.get)
    return tries[rate], rate


def _print_times(start, vectors, rate):
    """The optimizers take turns of ten steps, and race to the least loss that all of them reach."""
    runs = {
        f"quotorch, {precision}": _ours(start, vectors, rate, precision) for precision in ("full", "mixed")
    }
    for name, canonical in (("geoopt, QR", False), ("geoopt, its default", True)):
        # The canonical gradient of a square point is twice as long.
        peer, its_rate = geoopt.Stiefel(canonical=canonical), rate / (1 + canonical)
        runs[name] = learning(geoopt.optim.RiemannianSGD, peer, start, vectors, its_rate)
    curves = list(zip(*zip(*runs.values(), strict=True), strict=True))
    target = max(min(loss for _, _, loss in curve) for curve in curves)
    print(f"| optimizer | steps to a loss of {target:.3f} | seconds |")
    for name, curve in zip(runs, curves, strict=True):
        turn = next(turn for turn, (_, _, loss) in enumerate(curve) if loss <= target)
        print(f"| {name} | {10 * (turn + 1)} | {curve[turn][1]:.1f} |")


def _print_perplexities(model, training, test, random, learned):
    print("| rotation | unquantized | 4-bit weights | and activations |")
    for name, turn in {"none, not centred": None, "none": None, "random": random, "learned": learned}.items():
        turned, centred = model if turn is None else rotated(model, turn), "centred" not in name
        arms = [quantized(turned, training, activations=too, centred=centred) for too in (False, True)]
        scores = [f"{perplexity(arm, test):,.1f}" for arm in (turned, *arms)]
        print(f"| {name} | {' | '.join(scores)} |", flush=True)


@click.command()
@click.argument("table", type=click.Choice(["perplexity", "time"]))
@click.option(
    "--keep", type=click.Path(path_type=Path), default="runs/rotation.pt", help="Where the rotation is kept."
)
def main(table, keep):
    torch.manual_seed(0)
    model, (training, test) = AutoModelForCausalLM.from_pretrained(MODEL).eval(), texts()
    start = qt.manifolds.SpecialOrthogonal().random(768, 768).data
    vectors = vectors_to_flatten(model, training)
    if not keep.exists():
        keep.parent.mkdir(parents=True, exist_ok=True)
        torch.save(_best_on_training_text(model, training, start, vectors), keep)
    rotation, rate = torch.load(keep)
    if table == "time":
        _print_times(start, vectors, rate)
    else:
        _print_perplexities(model, training, test, start, rotation)


if __name__ == "__main__":
    main()
