"""The options that every method has. Their defaults were chosen on held-out parts of training sets."""

from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from quotorch.models.names import DINO, MINILM, SCRATCH
from quotorch.training.options import AUTO, COMMON, IMAGES, LEARNING, TABLES, Needs, needs_choice, option

_RATES = {"adam": 0.001, "rmsprop": 0.0005, "sgd": 0.03}
_OF_IMAGES = Needs("images", lambda s: s.backbone)
_stepwise_option = partial(option, LEARNING, stepwise=True)
_FINETUNING = Needs("--finetune", lambda s: s.finetune)


class CommonOptions(BaseModel):
    """A field that is None was not given or, in a plan, has no effect there."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", defer_build=True)

    dim: int = option(
        COMMON,
        "How many numbers an embedding has.",
        shown="64, or the features' width if less; one more for under 16 measurements",
        least=2,
    )
    backbone: str = option(
        COMMON,
        f"The network that turns an image into features: {DINO}, a name from timm, torchvision/NAME, "
        f"or {SCRATCH}, a small network that is trained from scratch.",
        shown=DINO,
        needs=_OF_IMAGES,
    )
    pretrained: bool = option(
        IMAGES,
        "Start the backbone from its published weights.",
        default=lambda s: s.backbone != SCRATCH,
        shown=f"yes, except for {SCRATCH}",
        needs=_OF_IMAGES,
    )
    finetune: bool = option(
        COMMON,
        "Train the backbone as well as the head. This is much slower.",
        default=lambda s: not s.pretrained,
        shown="no, unless it starts from scratch",
        needs=_OF_IMAGES,
    )
    validation: float = option(
        COMMON,
        "The share of the data that is held out to judge the training. 0 holds out nothing.",
        default=0.2,
        least=0,
        most=0.5,
    )
    unseen_classes: bool = option(
        COMMON,
        "Hold out whole classes, and not some samples of each. Give this if you will search among other "
        "classes than those of the training data.",
        default=lambda s: None if s.stepwise else False,
        shown="no; when training in batches, yes for 25 classes or more",
    )
    refit: bool = option(
        COMMON,
        "After judging, train again in the same way on all the data, and save that model.",
        default=True,
        shown="yes",
        needs=Needs(
            "features or a frozen backbone, and --validation above 0",
            lambda s: s.validation and not s.finetune,
        ),
    )
    seed: int = option(
        COMMON, "Decides everything that is random, so that a run can be repeated.", default=0, least=0
    )

    label_column: str = option(
        TABLES, "The column of the labels.", shown="one named label, class, category or the like"
    )
    text_column: str = option(
        TABLES, "The column of the texts.", shown="one named text, or the only one of text"
    )
    embedding_column: str = option(
        TABLES, "The column whose cells are lists of numbers.", shown="the only such one"
    )
    feature_columns: str = option(
        TABLES,
        "The columns of the features, with commas between their names. A * stands for any letters, as "
        "in 'dim_*'.",
        shown="all columns of numbers but labels and ids",
    )
    path_column: str = option(TABLES, "The column of the image files.", shown="the one that names images")
    group_column: str = option(
        TABLES,
        "The column, or an .npz's array, that says what each sample came from, such as its speaker, if new "
        "data will come from others. A group is held out as a whole, and a query never finds its own.",
        shown="none; near copies are found without it",
    )
    exact_labels: bool = option(
        TABLES,
        "Take each label as it is written, so that case and spacing matter. Otherwise Card beside card, a "
        "list, a mark such as nan or a lone -1, and class folders that are named like train and test are "
        "refused.",
        default=False,
        shown="no",
    )
    keep_extremes: bool = option(
        TABLES,
        "Take features that lie far beyond the rest of their column, such as -9999, as true values. "
        "Otherwise they are refused as marks for missing data.",
        default=False,
        shown="no",
        needs=Needs("features", lambda s: not (s.backbone or s.text_model)),
    )
    text_model: str = option(
        TABLES,
        "The sentence-transformers model that turns text into features: its name on the Hugging Face "
        "hub, or a folder.",
        shown=MINILM,
        needs=Needs("text", lambda s: s.text_model),
    )

    image_size: int = option(
        IMAGES,
        "The side, in pixels, of the square that each image is scaled to.",
        shown="the size that the backbone was made for",
        needs=_OF_IMAGES,
        least=1,
    )
    mirror: bool = option(
        IMAGES,
        "Average the features of each image and its mirror image, which takes twice as long.",
        default=AUTO,
        shown="yes, if that scores better",
        needs=Needs("a frozen backbone", lambda s: s.backbone and not s.finetune),
    )
    augment: Literal["photo", "drawing", "none"] = option(
        IMAGES,
        "How training images are varied. photo crops and mirrors them; drawing warps and turns them.",
        default="photo",
        needs=_FINETUNING,
    )

    head: Literal["stiefel", "quotient", "plain"] = _stepwise_option(
        "The kind of linear layer. With a well-chosen --lr all three do about as well; quotient suffers "
        "least from a poorly chosen one.",
        default="stiefel",
    )
    metric: Literal["preconditioned", "scale-invariant", "euclidean"] = _stepwise_option(
        "The Riemannian metric of a quotient head, which shapes its steps.",
        default="preconditioned",
        needs=needs_choice("head", "quotient"),
    )

    # `Settings` adds the choices of these two, from the list of methods.
    method: str = option(LEARNING, "How samples are drawn and compared.")
    loss: str = _stepwise_option("What training minimizes. Each method has its own losses.")
    epochs: int = _stepwise_option(
        "How many passes over the data to train for. The best one is kept.",
        shown="10 to 100, by the size of the data",
        least=1,
    )
    optimizer: Literal["adam", "sgd", "rmsprop"] = _stepwise_option(
        "The rule that updates the weights. sgd has a momentum of 0.9.", default="adam"
    )
    lr: float = _stepwise_option(
        "The learning rate: how large a step the optimizer takes.",
        default=lambda s: _RATES[s.optimizer] * (3 if s.from_scratch else 1),
        shown=", ".join(f"{rate} for {name}" for name, rate in _RATES.items())
        + "; three times as much if the backbone is trained from scratch",
        above=0,
    )
    backbone_lr: float = option(
        IMAGES,
        "The learning rate of the backbone.",
        default=lambda s: s.lr / 100 if s.pretrained else s.lr,
        shown="a hundredth of --lr; the same as --lr if the backbone is not pretrained",
        needs=_FINETUNING,
        above=0,
    )
    weight_decay: float = _stepwise_option(
        "How strongly the weights are pulled towards zero.", default=0.0, least=0
    )

    @property
    def from_scratch(self) -> bool:
        """Whether a backbone is trained from random weights."""
        return bool(self.finetune and not self.pretrained)

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}
