"""Networks that turn an image into a vector of features."""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn

from quotorch._util.errors import UserError
from quotorch._util.old_formats import has_logits_as_features
from quotorch.data.images import Preprocessing
from quotorch.models.names import DINO, LEAST_IMAGE_SIZE, SCRATCH

_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Backbone(nn.Module):
    """Takes RGB images with values from 0 to 1, and gives float32 features."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, preprocessing: Preprocessing, *, pretrained: bool) -> None:
        super().__init__()
        self.network = network
        for module in network.modules():  # converting the whole would fail on a 3-D convolution
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.preprocessing = preprocessing
        self.pretrained = pretrained
        self.precision = torch.float32
        for name in ("mean", "std"):
            self.register_buffer(
                name, torch.tensor(getattr(preprocessing, name)).view(3, 1, 1), persistent=False
            )

    def forward(self, images: Tensor) -> Tensor:
        features = self.view(images)
        return (features + self.view(images.flip(3))) / 2 if self.preprocessing.mirror else features

    def view(self, images: Tensor) -> Tensor:
        images = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        if self.precision == torch.float32:
            return self.network(images)
        with torch.autocast(images.device.type, self.precision):
            return self.network(images).float()

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        if self.pretrained:  # batches of a few classes would spoil the pretrained statistics
            for module in self.modules():
                if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm):
                    module.eval()
        return self

    @torch.no_grad()
    def width(self) -> int:
        size = self.preprocessing.size
        try:
            return self.eval().view(self.mean.new_zeros(1, 3, size, size)).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"the backbone takes no images of {size} pixels: change --image-size") from error


def rebuild_backbone(
    name: str, width: int, preprocessing: Preprocessing, *, pretrained: bool, download: bool
) -> Backbone:
    """The backbone of a stored run, which keeps its width and preprocessing whatever a new run would get."""
    built = build_backbone(
        name,
        pretrained=pretrained and download,
        size=preprocessing.size,
        keep_logits=has_logits_as_features(width),
    )
    return Backbone(built.network, preprocessing, pretrained=pretrained)


def build_backbone(name: str, *, pretrained: bool, size: int | None, keep_logits: bool = False) -> Backbone:
    """Only names from registries are taken, so that a run's folder can't point at a file or an address.

    With `keep_logits`, a classifier that ends in a convolution keeps it.
    """
    if name == SCRATCH:
        parts = _convnet(size or 48)
    elif name.startswith("torchvision/"):
        parts = _from_torchvision(name.removeprefix("torchvision/"), pretrained, size, keep_logits)
    else:
        parts = _from_timm(name.removeprefix("timm/"), pretrained, size)
    return Backbone(*parts, pretrained=pretrained)


@functools.lru_cache
def backbone_shape(name: str, size: int | None) -> tuple[int, Preprocessing]:
    """The width of its features and how it takes images, found without its weights or a download."""

    def measured(device: str) -> tuple[int, Preprocessing]:
        with torch.device(device), torch.random.fork_rng(devices=[]):
            backbone = build_backbone(name, pretrained=False, size=size)
            return backbone.width(), backbone.preprocessing

    try:
        return measured("meta")
    except (UserError, RuntimeError):  # some networks, such as RegNets, can't be built without real numbers
        return measured("cpu")


def _convnet(size: int) -> tuple[nn.Module, Preprocessing]:
    from quotorch.nn import ConvNet4

    if size < LEAST_IMAGE_SIZE[SCRATCH]:
        raise UserError(f"--image-size is {size}: {SCRATCH} pools four times, so give at least 16")
    # The last layer centres the features, as the data's mean does a pretrained backbone's.
    network = nn.Sequential(ConvNet4(channels=3), nn.BatchNorm1d(64 * (size // 16) ** 2, affine=False))
    return network, Preprocessing(size, 1.0, (0.5,) * 3, (0.5,) * 3)


def _from_timm(name: str, pretrained: bool, size: int | None) -> tuple[nn.Module, Preprocessing]:
    try:
        import timm
    except ImportError as error:
        raise UserError(
            f"the backbone {name} needs timm: `pip install timm`, or choose torchvision/resnet18 or {SCRATCH}"
        ) from error
    if name == DINO:
        size = size or 224
        if size < LEAST_IMAGE_SIZE[DINO]:
            raise UserError(f"--image-size is {size}: {DINO} has patches of 14 pixels, so give at least that")
        network = timm.create_model("vit_small_patch14_dinov2", num_classes=0, img_size=size)
        if pretrained:
            network.load_state_dict(_downloaded(name, _dino_weights, network))
        return network, Preprocessing(size, 1.0, *_IMAGENET)
    if not re.fullmatch(r"[\w.]+", name) or not (
        name in timm.list_pretrained() or name in timm.list_models()
    ):
        like = timm.list_pretrained(re.split(r"\W", name)[0] + "*")[:3]
        raise UserError(
            f"unknown backbone {name!r}: choose {DINO}, {SCRATCH}, torchvision/NAME, "
            f"or a name from timm such as {', '.join(like or ['resnet18.a1_in1k'])}"
        )
    known = timm.get_pretrained_cfg(name)
    options = {"img_size": size} if size and known is not None and known.fixed_input_size else {}
    network = _downloaded(name, timm.create_model, name, pretrained=pretrained, num_classes=0, **options)
    config = timm.data.resolve_model_data_config(network)
    size = size or config["input_size"][-1]
    return network, Preprocessing(
        size,
        min(config["crop_pct"], 1.0),
        config["mean"],
        config["std"],
        interpolation=config["interpolation"],
        crop_mode=config["crop_mode"],
    )


def _dino_weights(network: Any) -> dict[str, Tensor]:
    """The makers' own release, which has the names of the transformers library."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from timm.models.vision_transformer import checkpoint_filter_fn

    renames = {
        "embeddings.position_embeddings": "pos_embed",
        "embeddings.patch_embeddings.projection": "patch_embed.proj",
        "embeddings.cls_token": "cls_token",
        "encoder.layer": "blocks",
        "attention.output.dense": "attn.proj",
        "layer_scale": "ls",
        "lambda1": "gamma",
        "layernorm": "norm",
    }
    weights = {}
    for key, value in load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors")).items():
        for old, new in renames.items():
            key = key.replace(old, new)
        weights[key] = value
    del weights["embeddings.mask_token"]
    for key in [key for key in weights if ".query." in key]:
        parts = [weights.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        weights[key.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
    return checkpoint_filter_fn(weights, network)  # fits the position embeddings to the image size


def _from_torchvision(
    name: str, pretrained: bool, size: int | None, keep_logits: bool
) -> tuple[nn.Module, Preprocessing]:
    from torchvision import models

    if name not in models.list_models(models):
        raise UserError(f"torchvision has no classifier {name!r}: choose one such as torchvision/resnet18")
    weights = models.get_model_weights(name).DEFAULT
    usual, options = weights.transforms(), {}
    if name in ("googlenet", "inception_v3"):
        options = {"transform_input": True, "init_weights": False}
    elif name.startswith("vit_"):  # or it would have another shape without its weights than with them
        options = {"image_size": usual.crop_size[0]}
    network = _downloaded(name, models.get_model, name, weights=weights if pretrained else None, **options)
    for auxiliary in ("aux_logits", "aux1", "aux2", "AuxLogits"):
        if hasattr(network, auxiliary):
            setattr(network, auxiliary, None)
    linear = [path for path, module in network.named_modules() if isinstance(module, nn.Linear)]
    if linear:
        network.set_submodule(linear[-1], nn.Identity())
    elif not keep_logits:  # SqueezeNet classifies each position, and then averages
        network.classifier = nn.AdaptiveAvgPool2d(1)
    crop = usual.crop_size[0] / usual.resize_size[0]
    return network, Preprocessing(
        size or usual.crop_size[0],
        min(crop, 1.0),
        usual.mean,
        usual.std,
        interpolation=usual.interpolation.value,
    )


def _downloaded(name: str, fetch: Any, *arguments: Any, **options: Any) -> Any:
    try:
        return fetch(*arguments, **options)
    except Exception as error:  # each hub's client has errors of its own
        reason = next(iter(str(error).splitlines()), type(error).__name__)
        raise UserError(
            f"cannot get the backbone {name}, which is downloaded on first use: {reason}"
        ) from error
