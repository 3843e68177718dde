"""Interleaved timing: every contender runs in every round, so that all meet the same machine."""

import contextlib
import math
import statistics
import time

import threadpoolctl
import torch


@contextlib.contextmanager
def one_thread():
    """For a peer that mixes torch's threads with NumPy's or faiss's, as two pools fight for the cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with threadpoolctl.threadpool_limits(1):
        yield
    torch.set_num_threads(before)


def median_seconds(contenders, *, rounds=7, burst=0.15):
    """The median time of a call of each contender. A round gives each about ``burst`` seconds."""
    repeats = {}
    for name, call in contenders.items():
        call()
        repeats[name] = max(1, round(burst / seconds_of(call, 1)))
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            times[name].append(seconds_of(call, repeats[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def seconds_of(call, repeats):
    _wait_for_device()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    _wait_for_device()
    return (time.perf_counter() - started) / repeats


def _wait_for_device():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def print_rows(work, times, *, longest=None):
    """An infinite time is that of a contender which was stopped after ``longest`` seconds."""
    first = next(iter(times))
    for name, seconds in times.items():
        over, seconds = ("over ", longest) if seconds == math.inf else ("", seconds)
        ratio = "" if name == first else f"{over}{seconds / times[first]:.3f}×"
        print(
            f"| {work if name == first else ''} | {name} | {over}{seconds * 1e3:,.2f} | {ratio} |", flush=True
        )
