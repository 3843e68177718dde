"""What a server accepts."""

from dataclasses import dataclass
from typing import Any

from quotorch._errors import UserError
from quotorch.models.names import MINILM

MEGABYTE = 10**6
_ENDLESS: Any = 2**63


class TooLargeError(UserError):
    pass


@dataclass(frozen=True)
class Limits:
    upload_mb: int = 2000
    unpacked_mb: int = 8000
    files: int = 200_000  # entries of an archive, or rows of features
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


UNLIMITED = Limits(**dict.fromkeys(("upload_mb", "unpacked_mb", "files", "features", "text"), _ENDLESS))


def at_most(limit: int, value: float, what: str) -> None:
    if value > limit:
        raise TooLargeError(f"{what} is {value:,}, past this server's limit of {limit:,}")
