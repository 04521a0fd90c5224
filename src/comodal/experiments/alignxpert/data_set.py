"""A data set's directory, and the spaces that are compared on it."""

import glob
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np
import polars as pl

from comodal.api.fit import fit
from comodal.data.columns import find_column
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.experiments.alignxpert.options import ALIGNXPERT_SPACES, BASELINE_SUFFIX, AlignXpertRunOptions
from comodal.experiments.cache import ResultCache
from comodal.io.inputs import to_table
from comodal.io.views.reader import read_view
from comodal.metrics.retrieval import compute_mean_interval
from comodal.progress import log
from comodal.spaces.space import Space
from comodal.storage import JsonObject


@dataclass(frozen=True)
class Split:
    """The table of items, and views with the same ids in the same order."""

    items: pl.DataFrame
    views: dict[str, View]

    @classmethod
    def read(cls, directory: Path, table_name: str, stems: Mapping[str, str]) -> Split:
        """Read the table `table_name`, and each view from the file that has its stem."""
        path = directory / table_name
        items = to_table(path, expected=["id"])
        items = items.rename({find_column(items.columns, ["id"]) or "id": "id"}, strict=False)
        if "id" not in items.columns or items["id"].has_nulls() or items["id"].is_duplicated().any():
            raise ComodalError(f"{path} needs a column `id`, with a different value in each row")
        return cls(items, {name: read_vectors(directory, stem, items["id"]) for name, stem in stems.items()})

    def check_width(self, name: str, other: View) -> None:
        """Raise ComodalError unless `other` is as wide as this split's view `name`."""
        if other.width != (view := self.views[name]).width:
            raise ComodalError(
                f"{other.name} has {other.width:,} columns, but {view.name} has {view.width:,}; "
                "use one encoder for both"
            )

    @cached_property
    def cache_key(self) -> dict[str, list[str]]:
        digests = {
            name: [source.digest for source in view.hash_sources()] for name, view in self.views.items()
        }
        return digests | {"ids": self.items["id"].to_list()}


def _find_files(directory: Path, stem: str) -> list[Path]:
    """Return the files named `stem`. A CSV file beside another format is taken to be its source table."""
    paths = sorted(directory.glob(f"{glob.escape(stem)}.*"))
    return [path for path in paths if path.suffix != ".csv"] or paths


def read_vectors(directory: Path, stem: str, ids: pl.Series, table_path: Path | None = None) -> View:
    """Read the file named `stem`, other than `table_path`, as a view with a row for each of `ids`, in order.

    A file without ids must already be in that order.
    """
    paths = [path for path in _find_files(directory, stem) if path != table_path]
    if len(paths) != 1:
        raise ComodalError(f"{directory} has {len(paths)} files of vectors called {stem}; give {stem}.npy")
    view = read_view(paths[0])
    if len(view) != len(ids):
        raise ComodalError(f"{paths[0]} has {len(view):,} rows, but the table beside it has {len(ids):,}")
    if view.ids is None:
        return replace(view, ids=ids)
    row_by_id = {item_id: row for row, item_id in enumerate(view.ids)}
    if missing_ids := [item_id for item_id in ids if item_id not in row_by_id]:
        raise ComodalError(
            f"{paths[0]} has ids such as {view.ids[0]!r}, but not {missing_ids[0]!r}; "
            "give it the ids of the table beside it, or none"
        )
    return replace(view, vectors=view.vectors[np.array([row_by_id[item_id] for item_id in ids])], ids=ids)


class MultiViewDataSet:
    """A directory with train/ and test/, each of which holds a table of items and a file for each view."""

    def __init__(self, directory: Path, options: AlignXpertRunOptions, cache: ResultCache) -> None:
        self.directory, self.options, self.cache = directory, options, cache
        self.name = directory.resolve().name
        stems = {view: options.text_view if view == "text" else view for view in options.views}
        self.train = Split.read(directory / "train", options.items, stems)
        test_stems = {view: stem for view, stem in stems.items() if _find_files(directory / "test", stem)}
        # With fewer than two test views, reading them all names the missing file.
        self.test = Split.read(
            directory / "test", options.items, test_stems if len(test_stems) > 1 else stems
        )
        for name, view in self.test.views.items():
            self.train.check_width(name, view)
        self._spaces: dict[str, Space] = {}

    def describe(self) -> str:
        views = [
            f"{self.options.text_view if name == 'text' else name}: {view.width:,} columns"
            + ("" if name in self.test.views else ", used only to fit the spaces")
            for name, view in self.train.views.items()
        ]
        return (
            f"{self.name}: {self.train.items.height:,} training and {self.test.items.height:,} test items. "
            f"{'; '.join(views)}."
        )

    def build_cache_key(self, space_name: str) -> JsonObject:
        """Return everything that the space `space_name` depends on."""
        return {"train": self.train.cache_key, **self._build_fit_options(space_name)}

    def get_space(self, name: str) -> Space:
        """Return the space `name`, fitted once on the training items."""

        def fit_space() -> Space:
            log.info(f"{self.name}: fitting {name}")
            return fit(self.train.views, **self._build_fit_options(name))

        if name not in self._spaces:
            self._spaces[name] = self.cache.get_model(name, self.build_cache_key(name), fit_space, Space.load)
        return self._spaces[name]

    def measure_spaces(self, measure: Callable[[Space, bool], pl.DataFrame]) -> pl.DataFrame:
        """Concatenate `measure(space, hub_correction)` over the spaces, under a first column `space`.

        Only the default space uses hub correction, which the paper does not have.
        """
        tables = {name: measure(self.get_space(name), name == "default") for name in self.options.space_names}
        return pl.concat(prepend_column(table, "space", name) for name, table in tables.items())

    def _build_fit_options(self, name: str) -> JsonObject:
        fit_options: JsonObject = {"seed": self.options.seed, "device": self.options.device}
        if name in ALIGNXPERT_SPACES:
            method_options = {"as_printed": name == "as-printed", "steps": self.options.steps}
            fit_options |= {"method": "alignxpert", "alignxpert": method_options}
        elif name.endswith(BASELINE_SUFFIX):
            fit_options |= {"method": "ridge", "into": name.removesuffix(BASELINE_SUFFIX)}
        return fit_options


def prepend_column(table: pl.DataFrame, name: str, value: str) -> pl.DataFrame:
    return table.select(pl.lit(value).alias(name), pl.all())


def compare_spaces(values: Mapping[str, np.ndarray], seed: int) -> pl.DataFrame:
    """Return the mean difference of every two spaces' paired `values`, with a 95% bootstrap interval."""
    rows = []
    for baseline, space in combinations(values, 2):
        differences = values[space] - values[baseline]
        rows.append((space, baseline, differences.mean(), *compute_mean_interval(differences, seed)))
    schema = dict.fromkeys(("space", "baseline"), pl.String)
    table = pl.DataFrame(
        rows, schema | dict.fromkeys(("difference", "low", "high"), pl.Float64), orient="row"
    )
    # Rounding errors must not move a bound of 0 to either side.
    return table.with_columns(pl.col(pl.Float64).round(9))
