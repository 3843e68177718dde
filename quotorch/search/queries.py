"""What a user gives as a query: a file or folder, or a sentence."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from quotorch._errors import UserError
from quotorch.data import Samples
from quotorch.data.reading import TABLE_SUFFIXES
from quotorch.data.samples import GUESSED, tidy
from quotorch.models.embedder import Embedder


def read_query(query: str, model: Embedder, read: "partial[Samples]") -> Samples:
    """`read` is `read_samples` with the user's options. Those about labels concern only the gallery."""
    is_table = query.lower().endswith(TABLE_SUFFIXES)
    # A sentence may well be the name of a folder, or end in ".csv".
    if model.text is not None and not (is_table and (os.path.isfile(query) or " " not in query)):
        if not query.strip():
            raise UserError("a query is empty: give a sentence")
        return Samples([tidy(query.strip())], [""], is_text=True)
    columns = replace(read.keywords["columns"], label=None) if is_table else GUESSED
    return read(Path(query), labelled=False, labels=None, columns=columns)
