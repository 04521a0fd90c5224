"""Both jobs on built-in data: a graph of simulated scenes, and a space for the halves of real digits."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from comodal.api.fit import fit
from comodal.concepts.graph import ConceptGraph
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.experiments.household import simulate
from comodal.io.files import hash_file
from comodal.io.scenes.reader import read_scenes
from comodal.io.table_writer import write_table
from comodal.outputs import StrPath, write_atomically
from comodal.report import write_report
from comodal.spaces.space import Space

SCENE_COUNT = 6_000
# Lists the hashes of the files that the demo wrote, which are the only ones that it may overwrite.
MANIFEST_NAME = ".comodal-demo"

_MISLABEL_INTERVAL = 200  # one scene in this many gets the previous scene's labels, for the audit to flag
_TEST_DIGIT_COUNT = 300
_LANDMARK_COUNT = 400  # below the default, which saves seconds
_VIEW_NAMES = ("top", "bottom")
_OUTPUT_NAMES = (
    *("scenes.jsonl", "household.comodal", "household.html", "classes.csv", "digits.comodal", "digits.html"),
    *("top.npz", "bottom.npz", "top-test.npz", "bottom-test.npz", "household.comodal.state"),
)


@dataclass(frozen=True)
class DemoResult:
    """The demo's models and test data.

    Attributes:
        graph: learned from the simulated scenes.
        space: fitted to the halves of the training digits.
        test_views: the halves of the test digits.
        classes: every digit's id and label.
    """

    graph: ConceptGraph
    space: Space
    test_views: dict[str, View]
    classes: pl.DataFrame


def run_demo(output_directory: StrPath, *, force: bool = False) -> DemoResult:
    """Write the inputs, models and reports into `output_directory`.

    Without `force`, it overwrites only unmodified files from a previous demo.
    """
    directory = Path(output_directory)
    if directory.exists() and not directory.is_dir():
        raise ComodalError(f"{directory} is a file; give the demo a directory")
    manifest = directory / MANIFEST_NAME
    previous_hashes = set(manifest.read_text(errors="replace").split()) if manifest.is_file() else set()
    for path in (directory / name for name in _OUTPUT_NAMES):
        if path.exists() and not force and hash_file(path).digest not in previous_hashes:
            raise ComodalError(
                f"{path} is not as the demo wrote it; choose another directory, or pass --force to replace it"
            )
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".demo-", dir=directory) as temporary_name:
        staging_directory = Path(temporary_name)
        result = DemoResult(_learn_graph(staging_directory), *_align_digits(staging_directory))
        staged_paths = sorted(staging_directory.glob("[!.]*"))  # without the lock files
        # The previous hashes stay, in case the moves below are interrupted.
        hashes = previous_hashes | {hash_file(path).digest for path in staged_paths}
        with write_atomically(manifest) as temporary_path:
            temporary_path.write_text("\n".join(sorted(hashes)))
        for path in staged_paths:
            path.replace(directory / path.name)
    return result


def _learn_graph(directory: Path) -> ConceptGraph:
    is_mislabelled = pl.int_range(pl.len()) % _MISLABEL_INTERVAL == 1
    labels = pl.when(is_mislabelled).then(pl.col("labels").shift()).otherwise("labels")
    write_table(simulate(SCENE_COUNT).with_columns(labels), directory / "scenes.jsonl")
    scenes = read_scenes(directory / "scenes.jsonl")
    graph = ConceptGraph().update(scenes)
    graph.save(directory / "household.comodal")
    write_report(graph, directory / "household.html", scenes=scenes, title="Simulated household scenes")
    return graph


def _align_digits(directory: Path) -> tuple[Space, dict[str, View], pl.DataFrame]:
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))  # the data set is grouped by writer
    pixels, labels = pixels[order], labels[order]
    classes = pl.DataFrame({"id": np.arange(len(labels)), "label": labels}).cast(pl.String)
    write_table(classes, directory / "classes.csv")
    test_views = {}
    for name, half in zip(_VIEW_NAMES, np.hsplit(pixels, 2), strict=True):
        view = View(half, classes["id"])
        test_views[name] = view[:_TEST_DIGIT_COUNT]
        test_views[name].save(directory / f"{name}-test.npz")
        view[_TEST_DIGIT_COUNT:].save(directory / f"{name}.npz")
    space = fit({name: directory / f"{name}.npz" for name in _VIEW_NAMES}, landmarks=_LANDMARK_COUNT)
    space.save(directory / "digits.comodal")
    texts = {
        name: classes.select("id", text=pl.format("{} of a {}, #{}", pl.lit(name), "label", "id"))
        for name in _VIEW_NAMES
    }
    title = "Halves of handwritten digits"
    write_report(space, directory / "digits.html", views=test_views, texts=texts, title=title)
    return space, test_views, classes
