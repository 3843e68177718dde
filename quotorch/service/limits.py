"""What a server accepts."""

from dataclasses import dataclass, fields
from typing import Any

from quotorch._util.errors import UserError
from quotorch.models.names import MINILM
from quotorch.training.common import CommonOptions

MEGABYTE = 10**6
LONGEST_MESSAGE = 2000
_ENDLESS: Any = 2**63


class TooLargeError(UserError):
    pass


@dataclass(frozen=True)
class Limits:
    upload_mb: int = 2000
    unpacked_mb: int = 8000
    text_mb: int = 250  # millions of characters in all texts and labels, once decoded
    memory_mb: int = 32_000  # of a job's processes
    files: int = 200_000  # files and folders of an archive, or rows of features
    queue: int = 32  # jobs that wait or run
    job_size: int = 20_000_000  # samples × epochs
    epochs: int = 1000
    batch: int = 4096
    batch_pixels: int = 512 * 224**2  # when the backbone is trained
    image_size: int = 518
    features: int = 8192
    backbones: tuple[str, ...] = ("dinov2-small", "resnet18.a1_in1k", "torchvision/resnet18", "convnet")
    text: int = 100_000  # characters of one text
    text_models: tuple[str, ...] = (MINILM,)


UNLIMITED = Limits(**{field.name: _ENDLESS for field in fields(Limits) if field.type is int})


def at_most(limit: int, value: float, what: str) -> None:
    if value > limit:
        raise TooLargeError(f"{what} is {value:,}, past this server's limit of {limit:,}")


def check_offered(settings: CommonOptions, limits: Limits) -> None:
    if settings.backbone is not None and settings.backbone not in limits.backbones:
        raise UserError(
            f"this server has no backbone {settings.backbone!r}: choose one of {', '.join(limits.backbones)}"
        )
    if settings.text_model is not None and settings.text_model not in limits.text_models:
        raise UserError(
            f"this server has no text model {settings.text_model!r}: choose one of "
            f"{', '.join(limits.text_models)}"
        )
    at_most(limits.epochs, settings.epochs or 0, "--epochs")
    at_most(limits.image_size, settings.image_size or 0, "--image-size")
