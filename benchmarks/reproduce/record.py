"""Every finished run, a line each, so that an interrupted reproduction goes on where it stopped."""

import json
import time
import warnings
from pathlib import Path


class NotRecordedError(Exception):
    pass


class Record:
    """Without ``data``, it only answers from the runs that it holds."""

    def __init__(self, path, data=None):
        self.path, self.data = Path(path), data
        text = self.path.read_text(encoding="utf-8") if self.path.exists() else ""
        self.runs, self.used = {}, {}
        for number, line in enumerate(text.splitlines(), 1):
            try:
                run = json.loads(line)
            except ValueError as error:
                raise ValueError(
                    f"line {number} of {path} is damaged: delete it, and it is run again"
                ) from error
            self.runs[_key(run["run"])] = run

    def scores(self, trial, **options):
        """``trial(data, **options)``, which gives a dict of scores."""
        run = {"trial": trial.__name__, **options}
        key = _key(run)
        if key not in self.runs:
            if self.data is None:
                raise NotRecordedError(key)
            started = time.process_time()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # a search tries settings that collapse
                scores = {name: round(value, 4) for name, value in trial(self.data, **options).items()}
            self.runs[key] = {
                "run": run,
                "scores": scores,
                "seconds": round(time.process_time() - started, 1),
            }
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:  # one short write, which a kill can't split
                file.write(json.dumps(self.runs[key]) + "\n")
        self.used[key] = self.runs[key]
        return self.runs[key]["scores"]


def _key(run):
    return json.dumps(run, sort_keys=True)
