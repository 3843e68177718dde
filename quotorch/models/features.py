"""A backbone's features of images, each computed once and kept in a cache."""

import dataclasses
import json
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from quotorch._torch.machine import Machine
from quotorch._util.progress import Bar
from quotorch.data.batches import image_batches
from quotorch.data.images import check_images
from quotorch.models.backbones import Backbone
from quotorch.models.cache import digest_of, identity_of, opened

_BATCH_PIXELS = 16 * 224**2  # on a CPU, larger batches fall out of its cache


def features_of(backbone: Backbone, paths: Sequence[str], machine: Machine, *, cache: bool = True) -> Tensor:
    """The (n, width) features of these images, on the CPU. Under torchrun, the processes share the work.

    With `cache`, unreadable images are named before the work starts.
    """
    mine = paths[machine.rank :: machine.ranks]
    compute = _cached if cache else _uncached

    def my_share() -> Tensor:
        features = compute(backbone.eval(), mine, machine, False)
        if backbone.preprocessing.mirror:
            features.add_(compute(backbone, mine, machine, True)).div_(2)
        return features

    shares = machine.on_each(my_share)
    if len(shares) == 1:
        return shares[0]
    features = shares[0].new_empty(len(paths), shares[0].shape[1])
    for rank, share in enumerate(shares[: len(paths)]):
        features[rank :: machine.ranks] = share
    return features


@torch.no_grad()
def _computed(
    backbone: Backbone, paths: Sequence[str], machine: Machine, mirrored: bool
) -> Iterator[tuple[list[int], Tensor]]:
    size = min(256, max(1, _BATCH_PIXELS // backbone.preprocessing.size**2))
    size *= 1 if machine.device.type == "cpu" else 8
    chunks = [list(range(len(paths))[start : start + size]) for start in range(0, len(paths), size)]
    batches = image_batches(paths, [(rows, [0]) for rows in chunks], backbone.preprocessing, machine)
    for rows, images in zip(chunks, batches, strict=True):
        yield rows, backbone.view(images.flip(3) if mirrored else images).cpu()


def _uncached(backbone: Backbone, paths: Sequence[str], machine: Machine, mirrored: bool) -> Tensor:
    return torch.cat(
        [torch.empty(0), *(features for _, features in _computed(backbone, paths, machine, mirrored))]
    )


def _cached(backbone: Backbone, paths: Sequence[str], machine: Machine, mirrored: bool) -> Tensor:
    keys = [identity_of(path) + b" mirrored" * mirrored for path in paths]
    steps = json.dumps(dataclasses.asdict(backbone.preprocessing) | {"mirror": None})
    with opened(
        digest_of(backbone, (str(backbone.network), backbone.precision, machine.device.type, steps))
    ) as cache:
        table, missing = cache.look_up(keys, backbone.width())
        if not mirrored:
            doubted = check_images([paths[row] for row in missing], progress=machine.progress)
            # These have keys of their own, so that they are checked, and named, each time.
            if doubted:
                keys = [key + b" doubted" * (path in doubted) for key, path in zip(keys, paths, strict=True)]
                table, missing = cache.look_up(keys, table.shape[1])
        new = [paths[row] for row in missing]
        with Bar(
            total=len(new),
            desc="mirrored" if mirrored else "features",
            unit="image",
            disable=not machine.progress,
            delay=1,
        ) as bar:
            for places, features in _computed(backbone, new, machine, mirrored):
                rows = [missing[place] for place in places]
                table[rows] = features.numpy()
                cache.add([keys[row] for row in rows], table[rows])
                bar.update(len(rows))
    return torch.from_numpy(table)
