"""The benchmarks' inputs by name, and how each is made.

    python benchmarks/inputs.py DIRECTORY NAME [tiny]

The harness runs this in a process of its own, so heavy imports wait inside the functions.
"""

import gzip
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

MILLION = 1_000_000
SHARDS = 8
# What a tiny run keeps of generated inputs, and of each real file.
TINY_FRACTION, TINY_SCENES, TINY_ROWS, TINY_COLUMNS = 0.002, 3000, 300, 32


@dataclass(frozen=True)
class BenchmarkInput:
    """`make(path, fraction)` writes it, at that fraction of its full size, once those in `needs` exist."""

    make: Callable[[Path, float], None]
    needs: str = ""


def build_command_input(line: str, output_option: str = "-o") -> BenchmarkInput:
    def make(path: Path, _: float) -> None:
        from comodal.cli.main import run_command

        if run_command([*shlex.split(line), output_option, str(path)]):
            sys.exit(1)

    return BenchmarkInput(make, line)


def find_real_data() -> Path | None:
    directory = os.environ.get("COMODAL_DATA")
    return Path(directory).resolve() if directory and Path(directory).is_dir() else None


def link_data(path: Path, fraction: float) -> None:
    """A link to the real data or, for a tiny run, the start of each file."""
    import numpy as np

    data = find_real_data()
    if fraction == 1:
        return path.symlink_to(data)
    patterns = ("scenes/*.gz", "vectors/*/*/*.npy", "vectors/*/*/items.csv", "media/flickr8k/captions.csv")
    for file in (file for pattern in patterns for file in data.glob(pattern)):
        copy = path / file.relative_to(data)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".npy":
            np.save(copy, np.load(file, mmap_mode="r")[:TINY_ROWS, :TINY_COLUMNS])
        else:
            opener, lines = (gzip.open, TINY_SCENES) if file.suffix == ".gz" else (open, TINY_ROWS + 1)
            with opener(file, "rb") as source, opener(copy, "wb") as start:
                start.writelines(islice(source, lines))
    (path / "vectors/scifact").symlink_to(data / "vectors/scifact")
    return (path / "media/flickr8k/images").symlink_to(data / "media/flickr8k/images")


def write_paper_scenes(path: Path, fraction: float) -> None:
    from inputs_scenes import PAPER_SCENES, write_paper_size

    write_paper_size(Path("data/scenes/coco.jsonl.gz"), path, scenes=round(PAPER_SCENES * fraction))


def write_ten_copies(path: Path, _: float) -> None:
    with path.open("wb") as output:
        for _ in range(10):
            with Path("paper.jsonl").open("rb") as source:
                shutil.copyfileobj(source, output)


def write_shards(path: Path, _: float) -> None:
    path.mkdir()
    size = Path("paper.jsonl").stat().st_size // SHARDS + 1
    with Path("paper.jsonl").open("rb") as source:
        for index in range(SHARDS):
            (path / f"{index}.jsonl").write_bytes(b"".join(source.readlines(size)))


def write_wide_scenes(path: Path, fraction: float) -> None:
    from inputs_scenes import write_wide

    sizes = {"labels": 20_000, "words": 500_000, "scenes": 400_000}
    write_wide(path, **{name: round(size * fraction) for name, size in sizes.items()})


def write_coco_file(path: Path, fraction: float) -> None:
    from inputs_coco import write_coco

    write_coco(path, 400 * fraction)


def write_second_household(path: Path, _: float) -> None:
    import comodal
    from comodal.experiments.demo import SCENE_COUNT
    from comodal.experiments.household import simulate

    comodal.learn(simulate(SCENE_COUNT, seed=1), path)


def write_names(path: Path, _: float) -> None:
    """Labels that the demo's scenes and COCO both have, each spelled like its word."""
    path.write_text("person dog cat couch chair bed cup apple banana laptop book sink\n".replace(" ", "\n"))


def build_planted_input(rows: int, width: int, seed: int = 0) -> BenchmarkInput:
    def make(path: Path, fraction: float) -> None:
        from inputs_vectors import write_planted

        write_planted(path, rows=max(round(rows * fraction), 10), width=width, seed=seed)

    return BenchmarkInput(make)


def write_many_views(path: Path, fraction: float) -> None:
    """30 noisy linear views, 600 rows by 32 columns, of 8 hidden factors."""
    import numpy as np

    path.mkdir()
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((600 if fraction == 1 else 60, 8))
    for index in range(30):
        rows = factors @ rng.standard_normal((8, 32)) + 3 * rng.standard_normal((len(factors), 32))
        np.save(path / f"{index}.npy", rows.astype(np.float32))


def build_few_pairs_input(left_path: str, right_path: str, pair_count: int) -> BenchmarkInput:
    """left.npy and right.npy, which pair by position. After `pair_count` rows, one or the other is NaN."""

    def make(path: Path, _: float) -> None:
        import numpy as np

        from comodal import read_view

        left, right = (np.array(read_view(source), np.float32) for source in (left_path, right_path))
        left[pair_count::2] = right[pair_count + 1 :: 2] = np.nan
        path.mkdir()
        np.save(path / "left.npy", left)
        np.save(path / "right.npy", right)

    return BenchmarkInput(make, f"{left_path} {right_path}")


def write_flickr_classes(path: Path, _: float) -> None:
    """Two classes that can be learned: the sign of each text vector's first value."""
    import numpy as np

    first = np.load("data/vectors/flickr8k/train/text.npy", mmap_mode="r")[:, 0]
    path.write_text("id,label\n" + "".join(f"{row},{int(value > 0)}\n" for row, value in enumerate(first)))


def build_photos_input(count: int) -> BenchmarkInput:
    def make(path: Path, fraction: float) -> None:
        path.mkdir()
        for photo in sorted(Path("data/media/flickr8k/images").iterdir())[: max(round(count * fraction), 1)]:
            shutil.copy(photo, path)

    return BenchmarkInput(make, "data pretrained")


def copy_captions(path: Path, _: float) -> None:
    shutil.copy("data/media/flickr8k/captions.csv", path)


def fetch_pretrained_models(path: Path, _: float) -> None:
    """Fetch the default models, so that no case is timed while it downloads."""
    from comodal.api.encode import DEFAULT_DETECTOR, DEFAULT_ENCODERS
    from comodal.media.hub import locate_model

    for model in (DEFAULT_ENCODERS["image"], DEFAULT_ENCODERS["text"], DEFAULT_DETECTOR):
        locate_model(model)
    path.touch()


INPUTS = {
    "data": BenchmarkInput(link_data),
    "demo": build_command_input("demo"),
    "household-2.comodal": BenchmarkInput(write_second_household),
    "names.txt": BenchmarkInput(write_names),
    "paper.jsonl": BenchmarkInput(write_paper_scenes, "data"),
    "paper-x10.jsonl": BenchmarkInput(write_ten_copies, "paper.jsonl"),
    "paper-shards": BenchmarkInput(write_shards, "paper.jsonl"),
    "coco-400mb.json": BenchmarkInput(write_coco_file),
    "wide.jsonl": BenchmarkInput(write_wide_scenes),
    "wide.comodal": build_command_input("learn wide.jsonl"),
    "coco.comodal": build_command_input("learn data/scenes/coco.jsonl.gz"),
    "audiocaps.comodal": build_command_input("learn data/scenes/audiocaps.jsonl.gz"),
    "household-fixes.csv": build_command_input("audit demo/scenes.jsonl", "--fixes"),
    "coco-fixes.csv": build_command_input("audit data/scenes/coco.jsonl.gz", "--fixes"),
    "few-halves": build_few_pairs_input("demo/top.npz", "demo/bottom.npz", 100),
    "few-flickr8k": build_few_pairs_input(
        "data/vectors/flickr8k/train/text.npy", "data/vectors/flickr8k/train/image.npy", 100
    ),
    "pairs-a.npy": build_planted_input(MILLION, 768),
    "pairs-b.npy": build_planted_input(MILLION, 384),
    "thirty-views": BenchmarkInput(write_many_views),
    "queries.npy": build_planted_input(1000, 384, seed=1),
    "planted.comodal": build_command_input("fit a=pairs-a.npy b=pairs-b.npy --method linear --dim 128"),
    "gallery.npy": build_command_input("transform planted.comodal a=pairs-a.npy --role gallery"),
    "prepared-queries.npy": build_command_input("transform planted.comodal b=queries.npy --role query"),
    "flickr8k.comodal": build_command_input(
        "fit text=data/vectors/flickr8k/train/text.npy image=data/vectors/flickr8k/train/image.npy"
    ),
    "flickr8k-classes.csv": BenchmarkInput(write_flickr_classes, "data"),
    "pretrained": BenchmarkInput(fetch_pretrained_models),
    "captions.csv": BenchmarkInput(copy_captions, "data pretrained"),
    "photos-1": build_photos_input(1),
    "photos-8": build_photos_input(8),
    "photos-200": build_photos_input(200),
    "photos-1.parquet": build_command_input("encode photos-1"),
    "photos-200.parquet": build_command_input("encode photos-200"),
}


def find_input_names(line: str) -> list[str]:
    """The inputs that a line's paths start with. `demo` alone is the command, and not the directory."""
    starts = re.findall(r"(?<![\w./-])[\w.-]+", re.sub(r"demo(?!/)", "", line))
    return [name for name in INPUTS if name in starts]


def add_dependencies(names: list[str]) -> list[str]:
    """The inputs, each after those that it is made from."""
    chains = ([*add_dependencies(find_input_names(INPUTS[name].needs)), name] for name in names)
    return list(dict.fromkeys(name for chain in chains for name in chain))


def main(directory: str, name: str, tiny: str = "") -> None:
    """Make one input in a temporary directory and then move it, so that no input is ever partial."""
    from tempfile import TemporaryDirectory

    os.chdir(directory)
    with TemporaryDirectory(dir=".") as temporary_directory:
        INPUTS[name].make(Path(temporary_directory, name), TINY_FRACTION if tiny else 1)
        for state_path in Path(temporary_directory).glob("*.state"):
            state_path.replace(state_path.name)
        Path(temporary_directory, name).replace(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
