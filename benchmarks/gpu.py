"""Time `search` and a million-pair `fit` on a GPU, beside plain torch doing the same products.

    python benchmarks/gpu.py DIRECTORY    the generated inputs, about 5 GB, are kept there

Each case reads its files and returns its result to the host. It is timed as a whole process, and as a second
call in a process that has already started CUDA.
"""

import subprocess
import sys
import time
from pathlib import Path


def search_with_comodal() -> None:
    import comodal

    space = comodal.load("planted.comodal")
    space.search({"b": "queries.npy"}, {"a": "gallery.npy"}, prepared=True, device="cuda")


def search_with_torch() -> None:
    import numpy as np
    import torch

    queries, gallery = (
        torch.from_numpy(np.load(name)).cuda() for name in ("prepared-queries.npy", "gallery.npy")
    )
    (queries @ gallery.T).topk(10).indices.cpu()


def fit_with_comodal() -> None:
    import comodal

    comodal.fit({"a": "pairs-a.npy", "b": "pairs-b.npy"}, method="linear", device="cuda")


def fit_with_torch() -> None:
    import numpy as np
    import torch

    a, b = (torch.from_numpy(np.load(name)).cuda() for name in ("pairs-a.npy", "pairs-b.npy"))
    for left, right in ((a, a), (b, b), (a, b)):
        (left.T @ right).cpu()


def write_inputs(row_count: int = 1_000_000) -> None:
    from inputs_vectors import write_planted

    import comodal

    write_planted(Path("pairs-a.npy"), rows=row_count, width=768)
    write_planted(Path("pairs-b.npy"), rows=row_count, width=384)
    write_planted(Path("queries.npy"), rows=1000, width=384, seed=1)
    space = comodal.fit({"a": "pairs-a.npy", "b": "pairs-b.npy"}, "planted.comodal", method="linear", dim=128)
    space.transform_to_file("b", "queries.npy", "prepared-queries.npy", role="query")
    space.transform_to_file("a", "pairs-a.npy", "gallery.npy", role="gallery")


CASES = {
    case.__name__: case for case in (search_with_comodal, search_with_torch, fit_with_comodal, fit_with_torch)
}


def run_case(name: str, directory: Path, *, warm: bool = False) -> float:
    """Return the seconds of one process, or with `warm` of the second call within one."""
    start = time.perf_counter()
    arguments = [sys.executable, Path(__file__).resolve(), name, *["warm"] * warm]
    output = subprocess.run(arguments, cwd=directory, check=True, stdout=subprocess.PIPE).stdout
    return float(output) if warm else time.perf_counter() - start


def main(target: str, warm: str = "") -> None:
    if target == "inputs":
        write_inputs()
    elif target in CASES:
        CASES[target]()
        if warm:
            start = time.perf_counter()
            CASES[target]()
            print(time.perf_counter() - start)
    else:
        directory = Path(target)
        directory.mkdir(parents=True, exist_ok=True)
        if not (directory / "gallery.npy").exists():
            run_case("inputs", directory)
        for name in CASES:
            process_seconds = min(run_case(name, directory) for _ in range(2))
            warm_seconds = run_case(name, directory, warm=True)
            print(f"{name:22}{process_seconds:6.2f} s a process, {warm_seconds:6.2f} s warm")


if __name__ == "__main__":
    main(*sys.argv[1:])
