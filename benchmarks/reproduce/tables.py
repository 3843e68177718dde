"""The Markdown tables, and their places in the docs: between <!-- NAME --> and <!-- end -->."""

import re
from collections import Counter

from benchmarks.reproduce.claims import claims
from benchmarks.reproduce.mnist import mnist_epoch_seconds
from benchmarks.reproduce.protocol import outcome
from benchmarks.reproduce.studies import STUDIES
from benchmarks.reproduce.verdicts import Interval, verdict

PAGES = ("docs/results.md", "benchmarks/reproduce/README.md")
_PLACE = re.compile(r"(<!-- ([\w-]+) -->\n).*?(<!-- end -->)", re.S)


def _markdown(header, align, rows):
    rule = "|" + "|".join("--:" if side == ">" else "---" for side in align) + "|\n"
    lines = [f"| {' | '.join(cells)} |\n" for cells in (header, *rows)]
    return "".join([lines[0], rule, *lines[1:]])


def _range(knob, chosen):
    values = [settings[knob] for settings in chosen]
    return f"{knob} " + " to ".join(f"{value:g}" for value in sorted({min(values), max(values)}))


def study_table(study, record):
    header, rows = ["", *study.measures.values(), "chosen"], []
    for name in study.contenders:
        result = outcome(study, name, record)
        scores = [f"{Interval.of(result.of(measure)):.2f}" for measure in study.measures]
        rows.append([name, *scores, ", ".join(_range(knob, result.chosen) for knob in result.chosen[0])])
    return _markdown(header, "<" + ">" * len(study.measures) + "<", rows)


def _epoch_table(record):
    seconds = record.scores(mnist_epoch_seconds)
    rows = [[name, f"{value:.2f} s", f"{value / seconds['plain']:.2f}×"] for name, value in seconds.items()]
    return _markdown(["", "an epoch", "against plain"], "<>>", rows)


def _verdict_table(judged):
    rows = [
        [
            "" if place else f"**{claim}**",
            one.test,
            one.published,
            "{:.2f} against {:.2f}".format(*one.ours),
            f"{one.gain:+.2f}",
            verdict(one.gain),
        ]
        for claim, comparisons in judged.items()
        for place, one in enumerate(comparisons)
    ]
    return _markdown(["claim", "test", "published", "ours", "gain", "verdict"], "<<<>><", rows)


def _headline_table(judged):
    verdicts, rows = ("holds", "doesn't hold", "can't tell"), []
    for claim, comparisons in judged.items():
        gains, counts = (
            [one.gain.mean for one in comparisons],
            Counter(verdict(one.gain) for one in comparisons),
        )
        span = f"{min(gains):+.1f} to {max(gains):+.1f}".replace("-", "−")
        rows.append([claim, span, *(str(counts[word] or "") for word in verdicts)])
    return _markdown(["claim", "gain, in points", *verdicts], "<>>>>", rows)


def all_tables(record):
    judged = claims(record)
    return {name: study_table(study, record) for name, study in STUDIES.items()} | {
        "epochs": _epoch_table(record),
        "verdicts": _verdict_table(judged),
        "headline": _headline_table(judged),
    }


def filled(page, tables):
    return _PLACE.sub(lambda place: place[1] + tables[place[2]] + place[3], page)
