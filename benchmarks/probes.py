"""Measurements that can be taken only inside a process. Each is printed as JSON.

python benchmarks/probes.py moments A.npy B.npy
python benchmarks/probes.py one_row SPACE VIEW
python benchmarks/probes.py embed GRAPH
"""

import json
import sys
import timeit

import numpy as np

import comodal

_BLAS_ROWS = 1 << 15


def time_moments(first: str, second: str) -> dict[str, float]:
    """`compute_moments`, reading from the files, against A'A, B'B and A'B on one float32 block in memory."""
    from comodal.fitting.options import FitOptions
    from comodal.fitting.preparation import FitInputs, build_training_set

    a, b = (np.array(np.load(path, mmap_mode="r")[:_BLAS_ROWS], np.float32) for path in (first, second))
    blas = len(a) / min(timeit.repeat(lambda: (a.T @ a, b.T @ b, a.T @ b), number=1, repeat=5))
    views = {"a": comodal.read_view(first), "b": comodal.read_view(second)}
    training = build_training_set(FitInputs(views), FitOptions(method="linear"))
    rate = training.item_count / timeit.timeit(training.compute_moments, number=1)
    return {"pairs_a_second": rate, "blas_pairs_a_second": blas, "percent": 100 * rate / blas}


def time_one_row(path: str, view: str) -> dict[str, float]:
    space = comodal.load(path)
    row = np.random.default_rng(0).random(space.projections[view].width, np.float32)
    calls = timeit.repeat(lambda: space.transform(view, row), number=1, repeat=5000)
    return {"microseconds": 1e6 * float(np.median(calls))}


def time_embed(path: str) -> dict[str, float]:
    """Both methods from loading the graph to the finished space, once a first step has imported torch."""
    comodal.load(path).embed(method="paper", steps=1)
    closed = timeit.timeit(lambda: comodal.load(path).embed(), number=1)
    paper = timeit.timeit(lambda: comodal.load(path).embed(method="paper"), number=1)
    return {"seconds": closed, "paper_seconds": paper, "times": paper / closed}


if __name__ == "__main__":
    print(
        json.dumps(
            {"moments": time_moments, "one_row": time_one_row, "embed": time_embed}[sys.argv[1]](
                *sys.argv[2:]
            )
        )
    )
