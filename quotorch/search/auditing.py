"""What spoils a labelled data set: wrong labels, and duplicates that disagree or leak into the test part."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quotorch._torch.default_device import cpu_by_default
from quotorch._util.errors import UserError
from quotorch._util.files import check_replaceable
from quotorch._util.labels import encode_labels
from quotorch.data import Samples
from quotorch.data.notes import in_part
from quotorch.search.duplicates import Duplicates, SameTexts
from quotorch.search.items import Items
from quotorch.search.loaded_run import Data, Embedded, LoadedRun, Location


@cpu_by_default()
def audit(
    run: Location,
    data: Data,
    *,
    test: Data | None = None,
    out: Location | None = None,
    labels: Location | None = None,
    **options: Any,
) -> dict[str, Any]:
    """List likely wrong labels and harmful duplicates, as `quotorch audit` does.

    Classes of under three samples are not judged. A backbone that was trained from scratch is used as it is,
    with a warning. A duplicate lies within at most 0.3 of the usual distance between neighbours. Texts are
    duplicates only if they are the same but for case, spacing and the marks that end a clause. In the table,
    a cell that a spreadsheet would run as a formula has an apostrophe in front.

    Args:
        run: The folder that `train` wrote. Only its features are used, and not what it learned.
        data: Whatever `train` reads, or `(X, y)` or `(X, y, ids)` in memory. All parts of it are read.
        test: The test part, if `data` is only the training part.
        out: A `.csv` file for the findings. A page of the same name, ending in `.html`, shows them.
        labels: The file of labels that goes with an `.npy`.
        **options: Where to compute, and a table's columns, as for `Index`.

    Returns:
        The number of `samples`, whether they are `divided` into train and test, and the `findings`. Each of
        those is a sample with its `kind`: `"wrong_label"`, `"conflicting_duplicate"` or `"leaked_duplicate"`.
        Its `others` are the evidence.
    """
    from quotorch.search.wrong_labels import doubted_labels

    loaded = LoadedRun(run, options)
    files = None if out is None else _files(Path(out).expanduser())
    read = [loaded.read(data, labelled=True, labels=labels)]
    if test is not None:
        read.append(loaded.read(test, labelled=True, split="test if divided", may_lack_ids=True))
        loaded.check_labels_agree(read[0].labels, read[1].labels)
    loaded.check_columns_were_used()
    samples = [part for part in read if isinstance(part, Samples)]
    if len(samples) < len(read):
        raise UserError("an index has already learned from its labels, so it can't be audited: give the data")
    parts = [loaded.embed(part) for part in samples]
    items, features = Items.joined([part.items for part in parts]), _unbiased_features(loaded, parts)
    classes, (codes,) = encode_labels(items.labels)
    trains, tests = in_part(samples[0], "train"), in_part(samples[0], "test")
    if test is not None:
        later = torch.ones(len(samples[1]), dtype=torch.bool)
        trains, tests = torch.cat([~tests, ~later]), torch.cat([tests, later])

    def described(row: int) -> dict[str, Any]:
        split = " and ".join(name for name, mask in (("train", trains), ("test", tests)) if mask[row])
        return items.described(row) | {"split": split or None}

    def finding(kind: str, row: int, others: list[tuple[int, float]], **more: Any) -> dict[str, Any]:
        evidence = [described(other) | {"distance": distance} for other, distance in others]
        return {
            "kind": kind,
            **described(row),
            "suggested_label": None,
            "confidence": None,
            **more,
            "others": evidence,
        }

    progress, rows = loaded.machine.progress, torch.arange(len(codes))
    findings = [
        finding(
            "wrong_label",
            one.row,
            one.evidence,
            suggested_label=classes[one.suggested],
            confidence=one.chance,
        )
        for one in doubted_labels(features, codes, progress=progress)
    ]
    duplicates = SameTexts(items.names) if loaded.is_text else Duplicates(features, codes, progress=progress)
    pairs = {
        (min(row, other), max(row, other)): far for row, other, far in duplicates.across(rows, rows, codes)
    }
    findings += [finding("conflicting_duplicate", row, [(other, far)]) for (row, other), far in pairs.items()]
    for row, other, far in duplicates.across(rows[tests], rows[trains], None):
        findings.append(finding("leaked_duplicate", row, [(other, far)]))
    result = {"samples": len(items), "divided": bool(trains.any() and tests.any()), "findings": findings}
    if files is not None:
        from quotorch.search.pages import write_audit

        write_audit(*files, loaded, result)
        result |= {"table": os.fspath(files[0]), "page": os.fspath(files[1])}
    return result


def _unbiased_features(loaded: LoadedRun, parts: list[Embedded]) -> Tensor:
    """Features that have not learned from the labels, where the run has any that are worth using."""
    from_scratch = loaded.is_finetuned and not loaded.model.architecture.pretrained
    if from_scratch:
        warnings.warn(
            "this run's backbone learned from its labels, and may have learned the wrong ones too: "
            "a run with a frozen backbone finds more",
            stacklevel=4,
        )
    features = [part.features if from_scratch else loaded.untrained_features(part) for part in parts]
    return torch.cat([one for one in features if one is not None])


def _files(out: Path) -> tuple[Path, Path]:
    """The table and the page. Neither may take the place of the user's own data."""
    from quotorch.search.pages import AUDIT_HEADER

    if out.is_dir() or not out.suffix:
        out = out / "audit.csv"
    if out.suffix.lower() not in (".csv", ".html"):
        raise UserError(f"--out is {out}: end its name in .csv, or give a folder")
    table, page = out.with_suffix(".csv"), out.with_suffix(".html")
    check_replaceable(table, AUDIT_HEADER, "audit")
    check_replaceable(page, "quotorch audit</title>", "audit")
    return table, page
