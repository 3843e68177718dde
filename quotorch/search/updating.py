"""Changes to an index on disk. Two at once take turns, so that neither is lost."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quotorch._util.errors import UserError
from quotorch.search.index import Index
from quotorch.search.index_file import is_index, locked
from quotorch.search.loaded_run import Data, Location


def update_file(
    run: Location,
    path: Path,
    data: Data | None,
    remove: Sequence[str],
    *,
    split: str,
    labels: Location | None,
    **options: Any,
) -> tuple[Index, dict[str, int]]:
    """The index as it was saved, and how many items were added, replaced and removed."""
    if not is_index(path):
        raise UserError(f"{path} is no index to update: write one first, without --update and --remove")
    if data is None and (split != "all" or labels is not None):
        raise UserError("--split and --labels have no effect without DATA: drop them")
    with locked(path):
        index = Index(run, path, **options)
        if not index._files:
            raise UserError(f"{path} is an index of another model: update it with that run")
        removed, left = index.remove(remove), len(index)
        replaced = 0 if data is None else index.add(data, split=split, labels=labels)
        index._loaded.check_columns_were_used()
        index._write(path)
    return index, {"added": max(0, len(index) - left), "replaced": replaced, "removed": removed}
