"""Labelled queries against a gallery: which of them can be scored, and where their searches go wrong."""

import functools
import os
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quotorch._util.errors import UserError
from quotorch._util.labels import encode_labels
from quotorch.data.samples import some_of
from quotorch.evaluation._nearest import SAME, Apart
from quotorch.evaluation._own_rows import own_rows
from quotorch.evaluation._retrieval import QueryScores, classmates_of, score_queries
from quotorch.search.items import Items

_LISTED = 10
SHOWN_MATCHES = 6


@dataclass(frozen=True)
class QueryGallery:
    queries: Items
    gallery: Items  # the queries themselves, if they search each other
    classes: list[str]
    codes: Tensor
    gallery_codes: Tensor
    apart: Apart  # a query finds neither itself nor its group

    @classmethod
    def of(
        cls,
        queries: Items,
        gallery: Items | None,
        groups: list[list[str] | None],
        *,
        by_file: bool,
        rounding: float,
    ) -> "QueryGallery":
        """`groups` has those of the queries and of the gallery, where they are known.

        `by_file` is for images, which are also the same item if they are the same file. `rounding` is as in
        `LoadedRun`.
        """
        known = queries if gallery is None else gallery
        classes, (codes, gallery_codes) = encode_labels(queries.labels, known.labels)
        if len(gallery_codes.unique()) < 2:
            where = "the data" if gallery is None else "the gallery"
            raise UserError(f"{where} has only one class, so every search would be right: give two or more")
        if groups[0] and groups[-1]:
            asked, numbers = encode_labels(groups[0], groups[-1])[1]
        else:
            asked = numbers = torch.arange(len(known))
            if gallery is not None:
                asked = _same_items(queries, gallery, by_file, rounding)
                equal = own_rows(queries.vectors, codes, gallery.vectors, gallery_codes)
                asked = asked if equal is None else torch.where(asked < 0, equal, asked)
        task = cls(queries, known, classes, codes, gallery_codes, (asked, numbers))
        task._say_what_is_left_out()
        return task

    @functools.cached_property
    def scorable(self) -> Tensor:
        """Which queries have a classmate to find."""
        return classmates_of(self.codes, self.gallery_codes, self.apart) > 0

    @functools.cached_property
    def found(self) -> tuple[Tensor, Tensor]:
        """Each query's distances to its nearest items, and their rows."""
        return self.gallery.search.nearest(self.queries.vectors, SHOWN_MATCHES, apart=self.apart)

    def score(self, queries: Tensor, gallery: Tensor | None, largest_k: int) -> QueryScores:
        """Score the same queries and gallery in any space."""
        gallery_codes = None if gallery is None else self.gallery_codes
        return score_queries(queries, self.codes, largest_k, gallery, gallery_codes, self.apart)

    def counts(self) -> dict[str, Any]:
        return {
            "samples": len(self.queries),
            "classes": len(self.codes.unique()),
            "gallery": None if self.gallery is self.queries else len(self.gallery),
            "scored_queries": int(self.scorable.sum()),
            "queries_without_class": int((~self.scorable).sum()),
        }

    def worst_classes(
        self, trained: QueryScores, untrained: QueryScores | None = None
    ) -> list[dict[str, Any]]:
        sizes = trained.codes.bincount()

        def means(values: Tensor) -> list[float]:
            return (trained.codes.bincount(values.double()) / sizes).tolist()

        precision, recall = means(trained.average_precision), means(trained.first_hit == 1)
        before = None if untrained is None else means(untrained.average_precision)
        imperfect = [code for code in sizes.nonzero()[:, 0].tolist() if precision[code] < 1 - 1e-9]
        return [
            {
                "label": self.classes[code],
                "queries": int(sizes[code]),
                "recall_at_1": recall[code],
                "map_at_r": precision[code],
                "untrained_map_at_r": None if before is None else before[code],
            }
            for code in sorted(imperfect, key=precision.__getitem__)[:_LISTED]
        ]

    def mistakes(self) -> list[tuple[int, tuple[int, int]]]:
        """Each scored query whose nearest item is of another class, with the two classes in order."""
        nearest = self.gallery_codes[self.found[1][:, 0]]
        rows = (self.scorable & (nearest != self.codes)).nonzero()[:, 0]
        pairs = torch.stack([self.codes[rows], nearest[rows]], 1).sort().values
        return [
            (row, (first, second)) for row, (first, second) in zip(rows.tolist(), pairs.tolist(), strict=True)
        ]

    def confusions(self) -> list[dict[str, Any]]:
        counts = Counter(sorted(pair for _, pair in self.mistakes()))
        return [
            {"labels": [self.classes[code] for code in pair], "queries": count}
            for pair, count in counts.most_common(_LISTED)
        ]

    def _say_what_is_left_out(self) -> None:
        lost = self.codes[~self.scorable]
        names = some_of([repr(self.classes[code]) for code in lost.unique().tolist()])
        if self.gallery is self.queries:
            what = "sample" if self.apart[1].bincount().max() == 1 else "group"
            said = f"{len(lost.unique())} classes have one {what}, which is searched for but never a query"
        else:
            said = f"{len(lost):,} queries are not scored, as their class is not in the gallery: {names}"
        if len(lost) == len(self.codes):
            raise UserError(
                f"no query has a reference of its own class outside its own group, so there is nothing to "
                f"retrieve: {names}"
            )
        if len(lost):
            warnings.warn(said, stacklevel=1)
        copies = 0 if self.gallery is self.queries else int((self.found[0][:, 0] < SAME / 100).sum())
        if 100 * copies > len(self.codes):
            warnings.warn(
                f"{copies:,} queries have an exact copy in the gallery, which flatters the scores: "
                "if they are the same items, give them the same ids",
                stacklevel=1,
            )


def _same_items(queries: Items, gallery: Items, by_file: bool, rounding: float) -> Tensor:
    """The row at which the gallery holds each query, or −1.

    Two files may each count their ids from 1, so the label and the embedding must agree too.
    """
    keys = [(queries.ids.tolist(), gallery.ids.tolist())]
    if by_file:
        keys.append(([*map(os.path.realpath, queries.names)], [*map(os.path.realpath, gallery.names)]))
    same = torch.full((len(queries),), -1)
    for asked, known in keys:
        rows: dict[str, list[int]] = {key: [] for key in asked}
        for row, key in enumerate(known):
            if key in rows:
                rows[key].append(row)
        for query, key in enumerate(asked):
            alike = [row for row in rows[key] if gallery.labels[row] == queries.labels[query]]
            if alike:
                nearest = (gallery.vectors[alike] - queries.vectors[query]).norm(dim=1).min(0)
                if nearest.values < rounding:
                    same[query] = alike[nearest.indices]
    return same
