"""Packs samples into an upload, from which the server reads the same samples in the same order."""

import json
import os
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from quotorch.data import Samples
from quotorch.service.uploads import COLUMNS, GROUPS, LISTING, TEXTS, PackedTexts


def pack(samples: Samples, file: IO[bytes]) -> None:
    columns: dict[str, Any] = {COLUMNS: json.dumps(vars(samples.columns))} if samples.columns else {}
    groups = samples.notes.get("group")
    if samples.features is not None:
        arrays: dict[str, Any] = {
            "features": samples.features.numpy(),
            "labels": samples.labels,
            "paths": samples.names,
        }
        if samples.groups:
            arrays["groups"] = samples.groups
        if groups:
            arrays[GROUPS] = groups
        np.savez(file, **(arrays | columns))
        return
    with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
        if samples.is_text:
            texts = PackedTexts(
                texts=samples.names, labels=samples.labels, columns=samples.columns, groups=groups
            )
            archive.writestr(TEXTS, json.dumps(texts.model_dump()), zipfile.ZIP_DEFLATED)
            return
        labels = {}
        for row, (path, label) in enumerate(zip(samples.names, samples.labels, strict=True)):
            name = os.fsencode(Path(path).name).decode(errors="replace").replace("\\", "_")
            archive.write(path, f"{row}/{name}")
            labels[f"{row}/{name}"] = label
        if groups:
            columns[GROUPS] = json.dumps(groups)
        archive.writestr(LISTING, json.dumps(labels | columns))
