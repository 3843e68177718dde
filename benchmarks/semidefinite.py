"""`minimize_psd` against CSDP, on one thread and by processor time, and on large graphs. Linux only.

    python -m benchmarks.semidefinite compare [FILE.dat-s ...]    # SDPLIB's max-cut, theta and gpp problems
    python -m benchmarks.semidefinite solve FILE ...              # a pose graph (.g2o), or a matrix (.npy)
    python -m benchmarks.semidefinite large [NODES ...]

CSDP is Debian's `coinor-csdp`. Install `libopenblas0-serial` with it, or it is eight times slower.
"""

import re
import resource
import shutil
import subprocess
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import click
import numpy as np
import scipy.sparse
import torch
from scipy.spatial.transform import Rotation

import quotorch as qt
from benchmarks.timing import one_thread, print_rows, seconds_of

warnings.filterwarnings("ignore", "Sparse")


def as_csr(rows, columns, values, n):
    return torch.sparse_coo_tensor(np.stack([rows, columns]), values, (n, n)).to_sparse_csr()


def read_sdpa(path):
    """The arguments of `minimize_psd` for a file that maximizes tr(CX). Its constraints tell its kind."""
    lines = [line for line in path.read_text(encoding="ascii").splitlines() if line[0] not in '"*']
    count, n = int(lines[0].split()[0]), int(re.findall(r"\d+", lines[2])[0])
    entries = np.loadtxt(lines[4:])
    matrix, i, j = entries[:, 0], entries[:, 2].astype(int) - 1, entries[:, 3].astype(int) - 1
    upper = scipy.sparse.coo_array((entries[matrix == 0, 4], (i[matrix == 0], j[matrix == 0])), (n, n))
    whole = (upper + scipy.sparse.triu(upper, 1).T).tocoo()
    C = as_csr(whole.row, whole.col, whole.data, n)
    C = C.to_dense() if whole.nnz > n * n / 10 else C
    problem, first = {"cost": lambda L: -(L * (C @ L)).sum(), "n": n}, (matrix == 1).sum()
    if count == n and first == 1:
        return problem | {"diagonal": 1}
    if count == n + 1 and first == n * (n + 1) / 2:
        return problem | {"diagonal": 1, "equalities": lambda L: L.sum(0).square().sum()}
    if first == n and (matrix > 1).sum() == count - 1:
        rows, columns = torch.tensor(i[matrix > 1]), torch.tensor(j[matrix > 1])
        return problem | {"trace": 1, "equalities": lambda L: (L @ L.T)[rows, columns]}
    raise click.ClickException(f"{path} is no max-cut, bisection or theta problem")


def read_pose_graph(path):
    """Rotation averaging, Σ‖RᵢRᵢⱼ − Rⱼ‖², where L stacks the Rᵢᵀ."""
    lines = path.read_text(encoding="ascii").splitlines()
    edges = np.array([line.split()[1:10] for line in lines if line.startswith("EDGE_SE3:QUAT")], float)
    ends, turns = edges[:, :2].astype(int), Rotation.from_quat(edges[:, 5:]).as_matrix()
    blocks = np.stack([turns.transpose(0, 2, 1), np.broadcast_to(-np.eye(3), turns.shape)], 1)
    residuals = scipy.sparse.bsr_array((blocks.reshape(-1, 3, 3), ends.ravel(), range(0, ends.size + 1, 2)))
    whole = (residuals.T @ residuals).tocoo()
    C = as_csr(whole.row, whole.col, whole.data, whole.shape[0])
    return {"cost": lambda L: (L * (C @ L)).sum(), "n": len(C), "blocks": 3}


def read_correlations(path):
    """The squared distance to the nearest correlation matrix."""
    A = torch.from_numpy(np.load(path))
    return {"cost": lambda L: (L @ L.T - A).square().sum(), "n": len(A), "diagonal": 1}


def random_laplacian(nodes):
    """A quarter of the Laplacian of a random graph whose mean degree is 6."""
    i, j = np.random.default_rng(0).integers(nodes, size=(2, 3 * nodes))
    edges = scipy.sparse.coo_array((np.full(len(i), 0.25), (i, j)), (nodes, nodes))
    return scipy.sparse.csgraph.laplacian((edges + edges.T).tocsr()).tocoo()


def write_max_cut(nodes, folder):
    upper, path = scipy.sparse.triu(random_laplacian(nodes)), folder / f"random{nodes}.dat-s"
    lines = [nodes, 1, nodes, "1 " * nodes]
    lines += [
        f"0 1 {i + 1} {j + 1} {value}" for i, j, value in zip(upper.row, upper.col, upper.data, strict=True)
    ]
    lines += [f"{k} 1 {k} {k} 1" for k in range(1, nodes + 1)]
    path.write_text("\n".join(map(str, lines)) + "\n", encoding="ascii")
    return path


def ours(problem, gap):
    """The seconds, the relative gap that is proved, and the result."""
    with one_thread():
        qt.optim.minimize_psd(lambda L: L[0] @ L[1], 2, diagonal=1)  # the first call imports parts of torch
        started = time.process_time()
        result = qt.optim.minimize_psd(**problem, gap=gap)
        seconds = time.process_time() - started
    assert result.certified, result
    return seconds, (result.value - result.bound) / abs(result.value), result


def csdp(path, gap, folder):
    """The seconds, the relative gap between its two values, and the primal one."""
    # CSDP divides its gap by 1 + |primal| + |dual|, so half of ours is the same accuracy.
    settings = f"axtol={gap}\natytol={gap}\nobjtol={gap / 2}\n"
    (folder / "param.csdp").write_text(settings, encoding="ascii")
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.run(["csdp", path.resolve()], cwd=folder, capture_output=True, text=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert "Success" in output, output
    primal, dual = (float(one) for one in re.findall(r"objective value: (\S+)", output))
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return seconds, abs(dual - primal) / abs(primal), primal


def large_row(nodes):
    laplacian = random_laplacian(nodes)
    C = as_csr(laplacian.row, laplacian.col, laplacian.data, nodes)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds, gap, result = ours({"cost": lambda L: -(L * (C @ L)).sum(), "n": nodes, "diagonal": 1}, 1e-3)
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return f"| {nodes:,} | {result.rank} | {gap:.1e} | {seconds:.1f} | {megabytes:,.0f} |"


def semidefinite(device):
    """The suite for any device: max-cut on a random graph, there and on the CPU."""

    def solve(place, nodes):
        i, j = torch.from_numpy(np.random.default_rng(0).integers(nodes, size=(2, 3 * nodes))).to(place)
        problem = {"cost": lambda L: -(L[i] - L[j]).square().sum() / 4, "n": nodes, "diagonal": 1}
        assert qt.optim.minimize_psd(**problem, gap=1e-3, device=place).certified

    solve(device, 100)  # to warm up
    for nodes in (1000, 10_000):
        times = {
            f"minimize_psd on {one}": seconds_of(partial(solve, one, nodes), 1) for one in (device, "cpu")
        }
        print_rows(f"max-cut of {nodes:,} nodes to 1e-3", times)


@click.group()
def main():
    pass


@main.command()
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--gap", default=1e-5, show_default=True)
@click.option("--largest", default=2000, show_default=True, help="The largest n that CSDP is given.")
def compare(files, gap, largest):
    """Solve each file with both, or else max-cut on three random graphs."""
    print("| problem | n | optimum | rank | s | gap | CSDP, s | its gap | its time over ours |")
    print("|---|" + "--:|" * 8)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path in files or [write_max_cut(nodes, folder) for nodes in (100, 500, 1000)]:
            problem, peer = read_sdpa(path), "| |"
            seconds, proved, result = ours(problem, gap)
            if shutil.which("csdp") and problem["n"] <= largest:
                their_seconds, their_gap, primal = csdp(path, gap, folder)
                assert abs(primal + result.value) <= 10 * gap * abs(primal), (primal, result)
                peer = f"{their_seconds:.2f} | {their_gap:.0e} | {their_seconds / seconds:.2g}×"
            row = f"{problem['n']:,} | {-result.value:.7g} | {result.rank} | {seconds:.2f} | {proved:.0e}"
            print(f"| {path.stem} | {row} | {peer} |", flush=True)


@main.command()
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
def solve(files):
    """Certify rotation averaging or the nearest correlation matrix to 1e-6."""
    print("| problem | n | optimum | rank | rounds | s | gap |\n|---|" + "--:|" * 6)
    for path in files:
        problem = read_pose_graph(path) if path.suffix == ".g2o" else read_correlations(path)
        seconds, proved, result = ours(problem, 1e-6)
        row = f"{result.value:.7g} | {result.rank} | {result.rounds} | {seconds:.2f} | {proved:.0e}"
        print(f"| {path.stem} | {problem['n']:,} | {row} |", flush=True)


@main.command()
@click.argument("sizes", nargs=-1, type=int)
def large(sizes):
    """Certify max-cut on random graphs to 1e-3, each in a process of its own."""
    print("| nodes | rank | gap | s | added memory, MB |\n|--:|--:|--:|--:|--:|")
    for nodes in sizes or (10_000, 100_000):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(pool.submit(large_row, nodes).result(), flush=True)


if __name__ == "__main__":
    main()
