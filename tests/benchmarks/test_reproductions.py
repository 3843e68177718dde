"""The rules of the fair test, and that the docs show what was recorded."""

from pathlib import Path

import pytest
from scipy import stats

from benchmarks.reproduce import rates, tables
from benchmarks.reproduce.protocol import Knob, Study, or_if_diverged, outcome, search
from benchmarks.reproduce.record import NotRecordedError, Record
from benchmarks.reproduce.verdicts import gain, verdict

ROOT = Path(__file__).parents[2]


def test_the_docs_show_the_recorded_runs_and_no_run_is_left_out():
    record = Record(ROOT / "benchmarks/reproduce/results.jsonl")
    made, pages = tables.all_tables(record), [(ROOT / name).read_text("utf-8") for name in tables.PAGES]
    assert [tables.filled(page, made) for page in pages] == pages
    assert [name for name, table in made.items() if table not in "".join(pages)] == []
    assert record.runs.keys() - record.used.keys() == set()


def test_the_search_climbs_within_its_budget():
    knobs, tried = {"a": Knob(2, tuple(range(9))), "b": Knob(2, tuple(range(9)))}, []

    def score(settings):
        tried.append(tuple(settings.values()))
        return -abs(settings["a"] - 5) - abs(settings["b"] - 1)

    assert search(knobs, 12, score) == {"a": 5, "b": 1}
    assert len(tried) == len(set(tried)) == 12


def test_each_seeds_validation_alone_chooses_and_a_stopped_study_goes_on(tmp_path):
    calls = []

    def trial(_, *, split, seed, lr):
        if len(calls) == 4 and not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            raise KeyboardInterrupt
        calls.append((split, seed, lr))
        return {"error": abs(lr - 1 - seed) if split == "validation" else 6 / lr}

    study = Study(
        "toy", trial, {"error": ""}, {"one": {"lr": Knob(2, (1, 2, 3))}}, budget=3, seeds=3, sign=-1
    )
    with pytest.raises(KeyboardInterrupt):
        outcome(study, "one", Record(tmp_path / "runs", tmp_path))
    with pytest.raises(NotRecordedError):
        outcome(study, "one", Record(tmp_path / "runs"))
    result = outcome(study, "one", Record(tmp_path / "runs", tmp_path))
    assert (result.chosen, result.of("error")) == ([{"lr": 1}, {"lr": 2}, {"lr": 3}], [6, 3, 2])
    searches = [("validation", seed, lr) for seed in range(3) for lr in (2, 1, 3)]
    assert calls == [*searches, ("test", 1, 1), ("test", 2, 2), ("test", 3, 3)]


@pytest.mark.parametrize(("title", "expected"), [("MNIST error", [3, 1]), ("cub100 MAP@R", [5, 2])])
def test_a_head_is_judged_on_its_best_seven_rates_in_a_row(title, expected, monkeypatch):
    by_seed = [[0, 1, 2, 3, 4, 5, 6, 7, 8], [8, 1, 1, 1, 1, 1, 1, 1, 8]]
    monkeypatch.setattr(rates, "scores", lambda *_: by_seed)
    assert rates.over_best_decades(title, "Adam", "plain", None) == expected


def test_a_damaged_record_is_named_with_its_line(tmp_path):
    (tmp_path / "runs").write_text('{"run": {}}\n{"run": {"tri')
    with pytest.raises(ValueError, match=r"line 2 of .*runs is damaged"):
        Record(tmp_path / "runs")


def test_only_divergence_counts_as_a_guess():
    @or_if_diverged(error=90)
    def trial(message):
        raise ValueError(message)

    assert trial("training diverged in epoch 1") == {"error": 90}
    with pytest.raises(ValueError, match="exist"):
        trial("data does not exist")


def test_a_gain_has_the_paired_t_interval():
    better, worse = [3.0, 5.1, 4.2, 7.0], [2.5, 4.0, 4.1, 6.1]
    expected, ours = stats.ttest_rel(better, worse).confidence_interval(), gain(better, worse)
    assert (ours.mean - ours.half_width, ours.mean + ours.half_width) == pytest.approx(expected)
    assert gain(better, worse, -1).mean == -ours.mean


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([1.0, 1.1, 0.9], "holds"),
        ([-1.0, -1.1, -0.9], "doesn't hold"),
        ([0.0, 0.1, -0.1], "doesn't hold"),
        ([0.0, 0.0, 0.0], "doesn't hold"),
        ([2.0, 0.0, 1.0], "can't tell"),
        ([-2.0, 0.0, -1.0], "can't tell"),
    ],
)
def test_verdicts(gains, expected):
    assert verdict(gain(gains, [0, 0, 0])) == expected
