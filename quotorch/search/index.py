"""A gallery's embeddings under a run's model: search it, classify with it, update it and save it."""

import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from quotorch._torch.default_device import cpu_by_default
from quotorch._util.checks import check_count
from quotorch._util.errors import UserError
from quotorch.data import Samples
from quotorch.data.cells import key_of
from quotorch.data.columns import ID_HEADERS
from quotorch.data.labels import without_decimals
from quotorch.data.notes import in_table_order
from quotorch.data.samples import is_image_name, some_of, tidy
from quotorch.search.classifying import Classifier
from quotorch.search.index_file import (
    check_has_only_our_arrays,
    check_nothing_is_lost,
    checksums_of,
    locked,
    write_index,
)
from quotorch.search.items import Items
from quotorch.search.loaded_run import Data, LoadedRun, Location


class Index:
    """A gallery, embedded by a run's model and held in memory. Its search is exact.

    Data is whatever the commands read, or is in memory as `X`, `(X, y)` or `(X, y, ids)`, where X is an
    array, a list of texts or a list of image files. Labels and ids come back as strings.

    Another model's index is refused, unless the run takes features of that width. If the other model took
    that width too, the index may just be stale, so it is taken only if the run was trained on that very file.
    A file without a fingerprint can't be checked: it is used with a warning, and saving it gives it none.

    Args:
        run: The folder that `train` wrote.
        gallery: The data to embed, or an index that `save` or `quotorch embed` wrote with this run.
        split: Which part of divided data to read: `"train"`, `"test"` or `"all"`.
        labels: The file of labels that goes with an `.npy`.
        **options: `device`, `precision`, `workers` and `progress`, as for `train`. And the names of a table's
            columns: `id_column`, `label_column`, `path_column`, `text_column`, `embedding_column` or
            `feature_columns`. `exact_labels` and `keep_extremes` are as for `train` too.
    """

    _classifier: Classifier | None

    @cpu_by_default()
    def __init__(
        self,
        run: Location,
        gallery: Data,
        *,
        split: str = "all",
        labels: Location | None = None,
        **options: Any,
    ) -> None:
        self._loaded = LoadedRun(run, options)
        read = self._loaded.read(gallery, labelled=False, split=split, labels=labels)
        self._files = dict(self._loaded.last_read)  # those that it was read from or saved to, as they were
        if not self._files:  # with an index, they may be meant for the queries, or for items to add
            self._loaded.check_columns_were_used()
        self._hold(self._loaded.embed(read).items)

    def __len__(self) -> int:
        return len(self._items)

    @property
    def ids(self) -> list[str]:
        """The id of each item."""
        return self._items.ids.tolist()

    @property
    def embeddings(self) -> np.ndarray:
        """The items' embeddings, as a read-only float32 array with a row for each id."""
        view = self._items.vectors.numpy()
        view.flags.writeable = False
        return view

    @cpu_by_default()
    def search(self, queries: Data, *, k: int = 5) -> list[dict[str, Any]]:
        """Find the items that are nearest to each query.

        Args:
            queries: Any data, or an image file. For a run on text, strings are always texts, and a file is
                a `Path`.
            k: How many matches each query gets.

        Returns:
            For each query, its name as `query`, its `id` and its `matches`, from the nearest on. A match has
            an `id`, a `label`, a `distance` and a `path`, which for a run on text is the text.
        """
        check_count("k", k)
        self._check_not_empty()
        asked = self._loaded.embed(self._loaded.read_queries(queries), cached=False).items
        found = self._items.search.nearest(asked.vectors, k, progress=self._loaded.machine.progress)
        return [
            {"query": str(name), "id": str(own), "matches": matches}
            for name, own, matches in zip(asked.names, asked.ids, self._items.matches(*found), strict=True)
        ]

    @cpu_by_default()
    def classify(
        self, queries: Data, *, accept: float = 0.95, calibration: Data | None = None, k: int = 3
    ) -> list[dict[str, Any]]:
        """Give each query the label of its nearest item, or None if that is too far away.

        Queries are assumed to come as often from each class as the items do, so small classes are refused
        more. With little training data the refitted model is clearly better than the one that was calibrated,
        and accepts more than is asked. Accepting 95 % takes 19 samples to calibrate on, and 99 % takes 99.

        Args:
            queries: Any data, or an image file. For a run on text, strings are always texts, and a file is
                a `Path`.
            accept: About this share of the queries of known classes gets a label. With 1, every query does.
            calibration: Samples of the gallery's classes that the model was not trained on, from which to
                find the threshold. By default, what `train` measured on its held-out data is used.
            k: How many of the nearest items each query gets as evidence.

        Returns:
            For each query, in their order, what `search` returns and three more keys. `label` is None for
            "none of these". `confidence` is the chance that the nearest item's label is right, if the
            query is of a known class. `threshold` is the largest distance that is accepted, or None.
        """
        check_count("k", k)
        self._check_not_empty()
        read = self._loaded.read_queries(queries)
        if self._classifier is None:
            self._classifier = Classifier(self._loaded, self._items)
        rule = self._classifier.rule(accept, calibration)
        asked = self._loaded.embed(in_table_order(read) if isinstance(read, Samples) else read, cached=False)
        return self._classifier.answers(asked.items, rule, k)

    @cpu_by_default()
    def add(self, data: Data, *, split: str = "all", labels: Location | None = None) -> int:
        """Embed more items. Each takes the place of those that have its id.

        Ids from another column than the index's own are refused, unless `id_column` names that.

        Args:
            data: Any data that has ids, or another index of this model.
            split: Which part of divided data to read.
            labels: The file of labels that goes with an `.npy`.

        Returns:
            How many items were replaced.
        """
        read = self._loaded.read(
            data, labelled=False, split=split, labels=labels, usual_ids=self._items.id_column
        )
        ids = ([""] if read.numbered else read.ids) if isinstance(read, Items) else read.notes.get("id", [""])
        if "" in ids:
            raise UserError(
                "each item to add needs an id: give a column id, an array ids or (X, y, ids), "
                "or name the column with --id-column"
            )
        named = self._loaded.columns.id
        if len(self) and len(ids) and not (named and key_of(named) == key_of(read.id_column or "")):
            _check_same_kind_of_ids(self._items, read.id_column, ids[0])
        self._loaded.check_labels_agree(self._items.labels, read.labels)
        new = self._loaded.embed(read).items
        replaced = self._items.having(set(new.ids))
        if self._items.numbered and (
            clashes := [one for one in self._items.ids[replaced] if one.isdecimal()]
        ):
            raise UserError(
                f"the index was made without ids, so its ids {some_of(clashes)} are only row numbers: "
                "remove those items first if you mean to replace them"
            )
        if len(self) and (self._items.labels != "").all() and (new.labels == "").any():
            raise UserError("every item of the index has a label, so the new ones need labels too")
        self._hold(Items.joined([self._items.take(~replaced), new]))
        return int(replaced.sum())

    @cpu_by_default()
    def remove(self, ids: Iterable[str | int] | str | int) -> int:
        """Remove items. If an id is unknown, none is removed.

        Args:
            ids: One id, or several.

        Returns:
            How many items were removed.
        """
        listed = [ids] if isinstance(ids, str) or not isinstance(ids, Iterable) else ids
        wanted = {without_decimals(tidy(str(one))) for one in listed}
        removed = self._items.having(wanted)
        if unknown := sorted(wanted.difference(self._items.ids[removed])):
            raise UserError(f"the index has no item with the id {some_of(list(map(repr, unknown)))}")
        self._hold(self._items.take(~removed))
        return int(removed.sum())

    def save(self, path: Location, *, overwrite: bool = False) -> None:
        """Write the index. Whenever the process ends, the file is whole: the old one, or the new.

        Args:
            path: The file, whose name ends in `.npz`.
            overwrite: Replace whatever is there. By default a file is replaced only if this index was read
                from it and nobody has changed it since, or if it is an index that loses no item. Row
                numbers are no ids, and an image of the same name in another folder is another item.
        """
        path = Path(path).expanduser()
        if path.suffix.lower() != ".npz" or path.is_dir():
            raise UserError(f"{path} can't be an index: give a file whose name ends in .npz")
        with locked(path):
            seen = self._files.get(path.resolve()) if path.exists() else None
            if seen is None and not overwrite:
                check_nothing_is_lost(path, self._items, is_text=self._loaded.is_text)
            elif not overwrite and seen != checksums_of(path):
                raise UserError(
                    f"{path} has changed since this index read it: open it again and repeat the changes, "
                    "or give overwrite=True"
                )
            self._write(path, overwrite=overwrite)

    def _write(self, path: Path, *, overwrite: bool = False) -> None:
        if not overwrite:
            check_has_only_our_arrays(path)
        _warn_of_weak_ids(self.ids)
        write_index(path, self._items, self._loaded.provenance(), is_text=self._loaded.is_text)
        self._files[path.resolve()] = checksums_of(path)

    def _draw(self, results: list[dict[str, Any]], path: Path) -> None:
        from quotorch.search.picture import MOST_PICTURED, save_results

        if self._loaded.model.backbone is None or sum(len(one["matches"]) for one in results) > MOST_PICTURED:
            raise UserError(f"--picture draws images, and at most {MOST_PICTURED} results")
        save_results(results, path)

    def _hold(self, items: Items) -> None:
        self._items = items
        self._classifier = None

    def _check_not_empty(self) -> None:
        if not len(self):
            raise UserError("the index is empty: add items to it")


def _check_same_kind_of_ids(index: Items, column: str | None, an_id: str) -> None:
    """Ids of another kind would replace unrelated items. Those that are given as an array are trusted."""

    def kind(column: str | None, an_id: str) -> str | None:
        return f"the column {column!r}" if column else "the images' paths" if is_image_name(an_id) else None

    old, new = kind(index.id_column, index.ids[0]), kind(column, an_id)
    is_plain = old is None and (column is None or index.numbered or key_of(column) in ID_HEADERS)
    if new is not None and not is_plain and key_of(new) != key_of(old or ""):
        raise UserError(
            f"the ids of the index are from {old or 'an array'}, and those of the new items from {new}: "
            "if they are the same kind of id, name their column with --id-column"
        )


def _warn_of_weak_ids(ids: list[str]) -> None:
    counts = Counter(ids)
    if blank := counts.pop("", 0):
        warnings.warn(f"{blank:,} items have an empty id", stacklevel=4)
    if shared := [repr(one) for one, count in counts.items() if count > 1]:
        warnings.warn(
            f"duplicate ids, whose items are replaced and removed together: {some_of(shared)}", stacklevel=4
        )
