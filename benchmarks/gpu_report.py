"""Run the CUDA tests, the checks, a demo and the main benchmarks on a GPU, and write one report."""

import contextlib
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil
import torch


def parts(scratch):
    """A part's title, its limit in seconds, and Python's arguments. The limits sum to under 8 minutes."""
    workers = min(4, os.cpu_count() or 1)
    return [
        ("CUDA tests", 180, f"-m pytest -q -m cuda -n {workers} --tb=short".split()),
        ("Checks", 50, ["-m", "quotorch", "verify", "--device", "cuda", "--dtype", "float32", "--quiet"]),
        (
            "Digits",
            40,
            [*["-m", "quotorch", "demo", "--device", "cuda", "--quiet", "--picture"], f"{scratch}/demo.png"],
        ),
        *(
            (f"Benchmark: {suite}", 48, f"-m benchmarks {suite} --device cuda".split())
            for suite in ("stiefel", "batches", "semidefinite", "retrieval")
        ),
    ]


def outcome_of(arguments, limit):
    """The verdict and the output. A part that is stopped keeps what it has printed."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        process = psutil.Popen([sys.executable, "-u", *arguments], stdout=output, stderr=subprocess.STDOUT)
        try:
            verdict = "FAILED" if process.wait(limit) else "passed"
        except psutil.TimeoutExpired:
            verdict = "STOPPED at its limit"
            for one in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    one.kill()
        output.seek(0)
        return verdict, output.read().strip()


@click.command()
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="gpu-report.md")
def main(out):
    if not torch.cuda.is_available():
        raise click.ClickException("torch finds no CUDA GPU on this machine, so there is nothing to report")
    card = torch.cuda.get_device_properties(0)
    summary = [
        "# quotorch on a GPU\n",
        f"{card.name}, {card.total_memory / 2**30:.0f} GiB; {os.cpu_count()} CPU cores; "
        f"{platform.platform()}; "
        f"Python {platform.python_version()}; torch {torch.__version__} with CUDA {torch.version.cuda}\n",
        "| part | result | seconds |\n|---|---|--:|",
    ]
    sections, verdicts = [], set()
    with tempfile.TemporaryDirectory() as scratch:
        for title, limit, arguments in parts(scratch):
            started = time.perf_counter()
            verdict, output = outcome_of(arguments, limit)
            verdicts.add(verdict)
            summary.append(f"| {title} | {verdict} | {time.perf_counter() - started:.0f} |")
            is_table = title.startswith("Benchmark") and verdict != "FAILED"
            sections.append(f"\n## {title}\n\n" + (output if is_table else f"````text\n{output}\n````"))
            out.write_text("\n".join([*summary, *sections]) + "\n", encoding="utf-8")
            click.echo(f"{title}: {verdict}")
    click.echo(f"Report: {out}")
    sys.exit(verdicts != {"passed"})


if __name__ == "__main__":
    main()
