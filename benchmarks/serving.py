"""Time `serve` and an open gallery on 100,000 items. It reads memory from /proc, so it needs Linux.

    COMODAL_DATA=... python benchmarks/serving.py DIRECTORY    it keeps 1 GB of generated inputs there

The space is the default fit of 2,000 Flickr8k photos to their captions. The gallery repeats the photos'
vectors with noise, and the queries are test captions.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import faiss
import httpx2
import numpy as np
import polars as pl

import comodal

DATA = Path(os.environ["COMODAL_DATA"]).resolve()
ITEM_COUNT = 100_000
CLIENT_COUNT = 8
LOAD_SECONDS = 60
QUERIES = pl.read_csv(DATA / "media/flickr8k/captions.csv")["caption"][::17].to_list()


def write_inputs() -> None:
    train = DATA / "vectors/flickr8k/train"
    photos = comodal.read_view(train / "image.npy", ids=train / "items.csv")
    space = comodal.fit(
        {"image": photos, "text": train / "captions.npz"},
        "serving.comodal",
        encoders={"text": "sentence-transformers/all-MiniLM-L6-v2"},
        force=True,
    )
    vectors = np.resize(np.asarray(photos, np.float32), (ITEM_COUNT, photos.width))
    vectors *= 0.5 + np.random.default_rng(0).random(vectors.shape, np.float32)
    comodal.View(vectors, [f"{index}.jpg" for index in range(ITEM_COUNT)]).save("raw.parquet", force=True)
    space.transform_to_file("image", "raw.parquet", "prepared.parquet", role="gallery")


def time_calls(function: Callable[[object], object], arguments: list) -> np.ndarray:
    """Return the milliseconds of each call."""
    durations = []
    for argument in arguments:
        start = time.perf_counter()
        function(argument)
        durations.append(time.perf_counter() - start)
    return 1000 * np.array(durations)


@contextmanager
def run_server(gallery: str) -> Iterator[tuple[Callable[[str], object], int]]:
    """Yield a function that sends a typed query, and the server's process id."""
    command = [sys.executable, "-m", "comodal", "serve", "serving.comodal", f"image={gallery}", "--port", "0"]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
        httpx2.Client(timeout=60) as client,
    ):
        try:
            line = next(line for line in process.stderr if line.startswith(("serving", "error")))
            url = re.search(r"http://[\d.:]+", line)[0]
            yield (
                lambda text: client.post(f"{url}/search", json={"text": text}).raise_for_status(),
                process.pid,
            )
        finally:
            process.terminate()


def measure_latency(gallery: str) -> None:
    start = time.perf_counter()
    with run_server(gallery) as (send_query, _):
        send_query(QUERIES[0])
        print(f"{gallery}: first answer after {time.perf_counter() - start:.2f} s", end="")
        median, high = np.percentile(time_calls(send_query, QUERIES), [50, 95])
        print(f", then {median:.1f} ms, and {high:.1f} ms at the 95th percentile")


def measure_against_faiss() -> None:
    space = comodal.load("serving.comodal")
    gallery = space.open_gallery({"image": "prepared.parquet"})
    vectors = np.asarray(comodal.read_view(DATA / "vectors/flickr8k/test/captions.npz")[:200], np.float32)
    index = faiss.IndexFlatIP(gallery.data.width)
    index.add(gallery.data.vectors)
    own_times = time_calls(lambda vector: space.search({"text": vector}, gallery), list(vectors))
    peer_times = time_calls(
        lambda query: index.search(query[None], 10), list(space.transform("text", vectors, role="query"))
    )
    print(f"{space}: {np.median(own_times):.2f} ms a query, and faiss {np.median(peer_times):.2f} ms")


def measure_load() -> None:
    shutil.copy("prepared.parquet", "live.parquet")
    with run_server("live.parquet") as (send_query, process_id), ThreadPoolExecutor(CLIENT_COUNT) as pool:
        deadline = time.monotonic() + LOAD_SECONDS

        def count_answers() -> int:
            for count, text in enumerate(cycle(QUERIES)):
                if time.monotonic() > deadline:
                    return count
                send_query(text)
            return 0

        clients, megabytes = [pool.submit(count_answers) for _ in range(CLIENT_COUNT)], []
        for step in range(1, 11):
            time.sleep(max(0, deadline - LOAD_SECONDS * (1 - step / 10) - time.monotonic()))
            status = Path(f"/proc/{process_id}/status").read_text()
            megabytes.append(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) // 1000)
            if step in (3, 5, 7):
                Path(shutil.copy("prepared.parquet", "next.parquet")).replace("live.parquet")
        answer_count = sum(client.result() for client in clients)  # a failed request raises here
    print(f"{CLIENT_COUNT} clients, 3 replacements: {answer_count:,} answers, no error; MB: {megabytes}")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    os.chdir(sys.argv[1])
    if not Path("prepared.parquet").exists():
        write_inputs()
    measure_latency("prepared.parquet")
    measure_latency("raw.parquet")
    measure_against_faiss()
    measure_load()
