"""A run that is open for work: its model on a machine, and users' data read and embedded as it needs."""

import functools
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quotorch._errors import UserError
from quotorch._machine import choose_machine
from quotorch.data import Samples, read_samples
from quotorch.data.memory import by_column_names, samples_in_order
from quotorch.data.reading import TABLE_SUFFIXES
from quotorch.data.samples import GUESSED, Columns, tidy
from quotorch.data.sheets import open_sheet
from quotorch.models.backbones import rebuild_backbone
from quotorch.models.cache import digest_of
from quotorch.models.features import features_of
from quotorch.runs.folder import Run, load
from quotorch.search.embedding import embed_features, features_for
from quotorch.search.index_file import IndexFile, Maker, is_index, read_index
from quotorch.search.items import Items

Location = str | os.PathLike[str]
Data = Any  # a path; X, (X, y) or (X, y, ids) in memory; or, as a query, a sentence
_MACHINE_OPTIONS = ("device", "precision", "workers", "progress")
_COLUMN_OPTIONS = (
    *(f"{role}_column" for role in ("id", "label", "path", "text", "embedding")),
    "feature_columns",
)


@dataclass(frozen=True)
class Embedded:
    items: Items
    samples: Samples | None = None  # an index has neither samples nor features
    features: Tensor | None = None


class OpenRun:
    def __init__(self, run: Location, options: Mapping[str, Any]) -> None:
        for unknown in set(options).difference(_MACHINE_OPTIONS, _COLUMN_OPTIONS):
            raise TypeError(
                f"unknown option {unknown!r}: give {', '.join(_MACHINE_OPTIONS + _COLUMN_OPTIONS)}"
            )
        self.run, self.columns = Run(run), Columns.named_in(options)
        self.machine = choose_machine(**{name: options[name] for name in _MACHINE_OPTIONS if name in options})
        self.model = load(run, device=self.machine.device)
        self.trained_on = self.run.describe().trained_columns()
        self.name = self.run.folder.resolve().name

    @functools.cached_property
    def maker(self) -> Maker:
        backbone = self.model.backbone
        fingerprint = digest_of(self.model, backbone is not None and backbone.preprocessing.mirror)
        return Maker(name=self.name, fingerprint=fingerprint, center=self.model.head.center.tolist())

    def read(
        self,
        data: Data,
        *,
        labelled: bool,
        split: str = "all",
        labels: Location | None = None,
        columns: Columns | None = None,
        usual_ids: str | None = None,
    ) -> Samples | Items:
        """The samples, or the items if `data` is an index of this model.

        `usual_ids` is the column to take ids from, if a table has it and none is named.
        """
        if not isinstance(data, str | os.PathLike):
            return _in_memory(data, labelled, labels, self.trained_on.features)
        path = Path(data).expanduser()
        stored = read_index(path) if is_index(path) else None
        if stored is not None and self._is_ours(stored, path):
            if labelled and (stored.items.labels == "").any():
                raise UserError(f"{path} has items without a label: embed data in which each has one")
            return stored.items
        del stored
        return read_samples(
            path,
            split=split,
            labelled=labelled,
            columns=self.columns if columns is None else columns,
            trained_on=replace(self.trained_on, id=usual_ids),
            labels=None if labels is None else Path(labels),
            with_notes=True,
        )

    def columns_for(self, data: Data) -> Columns:
        """The named columns for one of several inputs, of which only some may be tables."""
        is_table = isinstance(data, str | os.PathLike) and os.fspath(data).lower().endswith(TABLE_SUFFIXES)
        if is_table and self.columns.id is not None and not _has_column(Path(data), self.columns.id):
            return replace(self.columns, id=None)
        return self.columns if is_table else GUESSED

    def read_queries(self, query: Data) -> Samples | Items:
        """The options about labels concern only the gallery."""
        if isinstance(query, str) and self.model.text is not None:
            # A sentence may well be the name of a folder, or end in ".csv".
            is_file = query.lower().endswith((*TABLE_SUFFIXES, ".npz"))
            if not (is_file and (os.path.isfile(query) or " " not in query)):
                if is_file or os.path.isdir(query):
                    warnings.warn(
                        f"the query {query!r} is taken as a sentence, and not as a file", stacklevel=1
                    )
                if not query.strip():
                    raise UserError("a query is empty: give a sentence")
                return Samples([tidy(query.strip())], [""], is_text=True)
        return self.read(query, labelled=False, columns=replace(self.columns_for(query), label=None))

    def embed(self, read: Samples | Items) -> Embedded:
        if isinstance(read, Items):
            return Embedded(read)
        features = features_for(self.model, read, self.machine)
        return Embedded(Items.of(read, embed_features(self.model, features, self.machine)), read, features)

    @property
    def is_finetuned(self) -> bool:
        return bool(self.run.describe().settings.get("finetune"))

    def untrained_features(self, embedded: Embedded) -> Tensor | None:
        """The features from before any training. A fine-tuned run must fetch its first backbone for them."""
        trained = self.model.backbone
        if embedded.samples is None or trained is None or not self.is_finetuned:
            return embedded.features
        settings = self.run.describe().settings
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.get("seed", 0))
            first = rebuild_backbone(
                str(self.model.architecture.backbone),
                self.model.architecture.features,
                trained.preprocessing,
                pretrained=trained.pretrained,
                download=True,
            )
        first.precision = self.machine.precision
        return features_of(first.to(self.machine.device), embedded.samples.names, self.machine)

    def _is_ours(self, stored: IndexFile, path: Path) -> bool:
        """Whether it holds this model's embeddings, and not features for it. If neither, it is refused."""
        architecture, maker, vectors = self.model.architecture, stored.maker, stored.items.vectors
        if maker is not None and maker.fingerprint == self.maker.fingerprint:
            return True
        takes_features = self.model.backbone is None and self.model.text is None
        if takes_features and vectors.shape[1] == architecture.features and self._is_input(stored, path):
            return False
        if maker is None and vectors.shape[1] == architecture.dim:
            warnings.warn(
                f"{path} doesn't say which model embedded it, and is taken for this run's: to be sure, "
                "embed the data again",
                stacklevel=1,
            )
            return True
        if maker is None:
            return False
        raise UserError(
            f"{path} is an index of another model, {maker.name!r} ({maker.fingerprint[:8]}), and this run is "
            f"{self.name!r} ({self.maker.fingerprint[:8]}): use that run, or embed the data again"
        )

    def _is_input(self, stored: IndexFile, path: Path) -> bool:
        """Whether a file of this run's input width holds features for it.

        That is in doubt if its maker took features of this width too, and so may be an earlier version of
        this model, or this model itself.
        """
        center, maker = self.model.head.center.cpu(), stored.maker
        if len(center) != (self.model.architecture.dim if maker is None else len(maker.center)):
            return True
        lengths = stored.items.vectors[:1000].norm(dim=1)
        if not bool(((lengths - 1).abs() < 0.01).any()):
            return True  # no model gave these
        if self.run.describe().unit_features is False or center.norm() > 1.01:
            return False
        if maker is not None:
            to_inputs = (torch.tensor(maker.center) - center).norm()
            if to_inputs < (stored.items.vectors.mean(0) - center).norm():
                return False  # this run's training data was more like the maker's than like the index
        warnings.warn(
            f"{path} is taken as features, and is embedded again: if it was meant as this run's index, "
            "embed the original data with this run",
            stacklevel=1,
        )
        return True


def _in_memory(data: Data, labelled: bool, labels: Location | None, trained_on: tuple[str, ...]) -> Samples:
    if labels is not None:
        raise UserError("labels= names the file that goes with an .npy: for data in memory, give (X, y)")
    is_pair = (
        isinstance(data, tuple) and bool(data) and not isinstance(data[0], str | os.PathLike | float | int)
    )
    if (is_pair and len(data) not in (2, 3)) or (labelled and (not is_pair or data[1] is None)):
        raise UserError("give a path, or the samples and their labels as (X, y) or (X, y, ids)")
    inputs, *rest = data if is_pair else (data,)
    return samples_in_order(by_column_names(inputs, trained_on), *rest)


def _has_column(table: Path, name: str) -> bool:
    return table.is_file() and bool(open_sheet(table, [name]).head.places(name))
