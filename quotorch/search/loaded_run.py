"""A run that is open for work: its model on a machine, and users' data read and embedded as it needs."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quotorch._torch.devices import has_fast_bfloat16
from quotorch._torch.machine import check_precision, choose_machine
from quotorch._util.errors import UserError
from quotorch.data import Samples, read_samples
from quotorch.data.frames import column_names
from quotorch.data.groups import grouped_by_folder
from quotorch.data.labels import AS_WRITTEN, marks_among, refuse_twins
from quotorch.data.memory import samples_in_order
from quotorch.data.reading import TABLE_SUFFIXES
from quotorch.data.samples import GUESSED, Columns, some_of
from quotorch.data.sheets import open_sheet
from quotorch.evaluation._nearest import SAME
from quotorch.models.backbones import rebuild_backbone
from quotorch.models.cache import digest_of
from quotorch.models.features import features_of
from quotorch.runs.folder import Run, load
from quotorch.runs.formats import precision_of
from quotorch.search.embedding import embed_features, features_for
from quotorch.search.index_file import Checksums, IndexFile, Provenance, is_index, read_index
from quotorch.search.items import Items

Location = str | os.PathLike[str]
Data = Any  # a path; X, (X, y) or (X, y, ids) in memory; or, as a query, a sentence
# Embeddings of one image lie about 0.03 apart if one was made in bfloat16, also by a batch of another size.
_BACKBONE_ROUNDING = 0.15
_MACHINE_OPTIONS = ("device", "precision", "workers", "progress")
_OPTIONS = (
    *_MACHINE_OPTIONS,
    *(f"{role}_column" for role in ("id", "label", "path", "text", "embedding", "group")),
    "feature_columns",
    "exact_labels",
    "keep_extremes",
)


@dataclass(frozen=True)
class Embedded:
    items: Items
    samples: Samples | None = None  # an index has neither samples nor features
    features: Tensor | None = None


class LoadedRun:
    def __init__(self, run: Location, options: Mapping[str, Any]) -> None:
        for unknown in set(options).difference(_OPTIONS):
            raise TypeError(f"unknown option {unknown!r}: give {', '.join(_OPTIONS)}")
        self.run, self.columns = Run(run), Columns.named_in(options)
        self.machine = choose_machine(**{name: options[name] for name in _MACHINE_OPTIONS if name in options})
        self.model, self.description = load(run, device=self.machine.device), self.run.describe()
        check_precision(options.get("precision"), has_backbone=self.model.backbone is not None)
        self.name, self.is_text = self.run.folder.resolve().name, self.model.text is not None
        self.exact_labels = bool(options.get("exact_labels") or self.description.settings.get("exact_labels"))
        self.last_read: dict[Path, Checksums] = {}  # the last index file, and what it held
        self._keep_extremes = bool(options.get("keep_extremes"))
        self._unused_columns = set(self.columns.names())
        self._precision_is_fixed = options.get("precision") is not None
        self._reuse_precision(self.description.precision)
        # The most by which two embeddings of one sample differ.
        self.rounding = SAME if self.model.backbone is None else _BACKBONE_ROUNDING

    @functools.cached_property
    def fingerprint(self) -> str:
        backbone = self.model.backbone
        return digest_of(self.model, backbone is not None and backbone.preprocessing.mirror)

    def provenance(self) -> Provenance:
        center = self.model.head.center.tolist()
        return Provenance(
            name=self.name,
            fingerprint=self.fingerprint,
            center=center,
            exact_labels=self.exact_labels,
            precision=precision_of(self.model),
        )

    def read(
        self,
        data: Data,
        *,
        labelled: bool,
        split: str = "all",
        labels: Location | None = None,
        may_lack_ids: bool = False,
        usual_ids: str | None = None,
        is_query: bool = False,
    ) -> Samples | Items:
        """The samples, or the items if `data` is an index of this model.

        `split` is "train", "test", "all", or "test if divided". With `may_lack_ids`, the column that is named
        for ids is used only if the table has it. `usual_ids` is the one to use if none is named.
        """
        if split not in ("train", "test", "all", "test if divided"):
            raise UserError(f"split is {split!r}: give 'train', 'test' or 'all'")
        path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
        inputs, y, ids = (None, None, None) if path else _unpacked(data)
        table = Path(labels).expanduser() if labels else path
        columns = self.columns if labels or column_names(inputs) or _is_table(path) else GUESSED
        if path is not None and path.suffix.lower() == ".npz" and labelled:
            columns = replace(columns, group=self.columns.group)
        if is_query or y is not None:
            columns = replace(columns, label=None)
        if ids is not None or (may_lack_ids and columns.id and not _has_column(table or inputs, columns.id)):
            columns = replace(columns, id=None)
        self._unused_columns -= set(columns.names())
        before, exact = (
            replace(self.description.trained_columns(), id=usual_ids),
            self.exact_labels or is_query,
        )
        read: Samples | Items
        if path is None:
            if labels is not None:
                raise UserError(
                    "labels= names the file that goes with an .npy: for data in memory, give (X, y)"
                )
            read = samples_in_order(
                inputs,
                y,
                ids,
                labelled=labelled,
                is_text=self.is_text,
                given=columns,
                before=before,
                exact_labels=exact,
            )
        elif labels is None and is_index(path) and (items := self._own_items(path, labelled)) is not None:
            read = items
        else:
            read = read_samples(
                path,
                split=split.split()[0],
                labelled=labelled,
                columns=columns,
                trained_on=before,
                labels=table if labels else None,
                with_notes=True,
                exact_labels=exact,
            )
        if split in ("train", "test") and (isinstance(read, Items) or "split" not in read.notes):
            raise UserError(f"{path or 'the data'} is not divided into train and test: drop --split")
        is_folder = path is not None and path.is_dir() and labels is None
        if is_folder and isinstance(read, Samples) and self.description.settings.get("grouped"):
            with contextlib.suppress(UserError):  # folders of classes alone are read as they are
                read = grouped_by_folder(read)
        return read

    def read_queries(self, query: Data) -> Samples | Items:
        """On a text run, a string is a text and opens no file."""
        if isinstance(query, str) and self.is_text:
            if not query.strip():
                raise UserError("a query is empty: give a sentence")
            query = [query]
        return self.read(query, labelled=False, may_lack_ids=True, is_query=True)

    def check_columns_were_used(self) -> None:
        if unused := sorted(map(repr, self._unused_columns)):
            raise UserError(
                f"no table is read in which to use the columns that are named, {some_of(unused)}: drop the "
                "option"
            )

    def check_labels_agree(self, known: Iterable[str], new: Iterable[str]) -> None:
        """Two inputs may spell one class in two ways."""
        known, new = set(map(str, known)), set(map(str, new))
        if not self.exact_labels and not new <= known:
            refuse_twins(known | new)
            for mark in marks_among(known | new) - known:  # too few new labels may not have shown that
                raise UserError(
                    f"the label {mark!r} looks like a mark for no label: if it is a class, give {AS_WRITTEN}"
                )

    def embed(self, read: Samples | Items, *, cached: bool = True) -> Embedded:
        if isinstance(read, Items):
            return Embedded(read)
        self._precision_is_fixed = True
        features = features_for(self.model, read, self.machine, cached=cached)
        if read.kind == "features" and not self._keep_extremes:
            self.model._check_magnitudes(features)
        return Embedded(Items.of(read, embed_features(self.model, features, self.machine)), read, features)

    @property
    def is_finetuned(self) -> bool:
        return bool(self.description.settings.get("finetune"))

    def untrained_features(self, embedded: Embedded) -> Tensor | None:
        """The features from before any training. A fine-tuned run must fetch its first backbone for them."""
        trained = self.model.backbone
        if embedded.samples is None or trained is None or not self.is_finetuned:
            return embedded.features
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.description.settings.get("seed", 0))
            first = rebuild_backbone(
                str(self.model.architecture.backbone),
                self.model.architecture.features,
                trained.preprocessing,
                pretrained=trained.pretrained,
                download=True,
            )
        first.precision = self.machine.precision
        return features_of(first.to(self.machine.device), embedded.samples.names, self.machine)

    def _own_items(self, path: Path, labelled: bool) -> Items | None:
        """The items of this model's index. None for another model's that holds features for this one."""
        stored = read_index(path)
        made, vectors = stored.provenance, stored.items.vectors
        if made.fingerprint is None:
            if (
                vectors.shape[1] != self.model.architecture.dim
                or ((vectors.norm(dim=1) - 1).abs() > 0.01).any()
            ):
                return None
            if self._was_trained_on(stored):
                return None
            warnings.warn(
                f"{path} doesn't say which model embedded it, and is taken for this run's: to be sure, "
                "embed the data again",
                stacklevel=1,
            )
        elif made.fingerprint != self.fingerprint:
            width = self.model.architecture.features
            fits = self.model.backbone is None and not self.is_text and vectors.shape[1] == width
            # A model that took this width too may be an earlier version of this one.
            if fits and (len(made.center) != width or self._was_trained_on(stored)):
                return None
            raise UserError(
                f"{path} is an index of another model, {made.name!r} ({made.fingerprint[:8]}), and this run "
                f"is {self.name!r} ({self.fingerprint[:8]}): use that run, or embed the data again"
                + ". If its rows are meant as features, save them in a file of their own"
                * fits
            )
        if labelled and (stored.items.labels == "").any():
            raise UserError(f"{path} has items without a label: embed data in which each has one")
        self.last_read = {path.resolve(): stored.checksums}
        self.exact_labels |= made.exact_labels
        self._reuse_precision(made.precision)
        self._precision_is_fixed = True
        return stored.items

    def _reuse_precision(self, stored: str | None) -> None:
        """Compute as the run or the index did, unless told otherwise or the device is slow in that format."""
        if self.model.backbone is None:
            return
        if stored is not None and not self._precision_is_fixed:
            precision = getattr(torch, stored)
            is_fast = _is_fast(precision, self.machine.device)
            self.machine = replace(self.machine, precision=precision if is_fast else torch.float32)
        self.model.backbone.precision = self.machine.precision

    def _was_trained_on(self, stored: IndexFile) -> bool:
        items = stored.items
        if not len(items) or items.vectors.shape[1] != self.model.architecture.features:
            return False
        samples = Samples(items.names.tolist(), items.labels.tolist(), items.vectors)
        return samples.paired().fingerprint() == self.description.data_fingerprint


def _is_fast(precision: torch.dtype, device: torch.device) -> bool:
    if device.type == "cpu":
        return precision == torch.bfloat16 and has_fast_bfloat16()
    return precision in (torch.float16, choose_machine(str(device)).precision)


def _unpacked(data: Data) -> tuple[Any, Any, Any]:
    """X, y and ids."""
    if not isinstance(data, tuple) or not data or isinstance(data[0], str | os.PathLike | float | int):
        return data, None, None
    if len(data) not in (2, 3):
        raise UserError("give a path, or the samples and their labels as (X, y) or (X, y, ids)")
    return data[0], data[1], data[2] if len(data) == 3 else None


def _is_table(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in TABLE_SUFFIXES


def _has_column(table: Any, name: str) -> bool:
    if isinstance(table, Path):
        return _is_table(table) and table.is_file() and bool(open_sheet(table, [name]).head.places(name))
    return name in column_names(table)
