"""Packs samples into an upload, from which the server reads the same samples in the same order."""

import json
import os
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from quotorch.data import Samples
from quotorch.service.archive import LISTING


def pack(samples: Samples, file: IO[bytes]) -> None:
    if samples.features is not None:
        arrays = {"features": samples.features.numpy(), "labels": samples.labels, "paths": samples.names}
        np.savez(file, **arrays | ({"groups": samples.groups} if samples.groups else {}))  # type: ignore[arg-type]
        return
    labels = {}
    with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
        for row, (path, label) in enumerate(zip(samples.names, samples.labels, strict=True)):
            name = os.fsencode(Path(path).name).decode(errors="replace").replace("\\", "_")
            archive.write(path, f"{row}/{name}")
            labels[f"{row}/{name}"] = label
        archive.writestr(LISTING, json.dumps(labels))
