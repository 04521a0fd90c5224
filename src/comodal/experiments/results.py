"""A reproduction's output directory: a CSV file for each table, and one page for each paper."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from comodal.errors import ComodalError
from comodal.experiments.cache import ResultCache
from comodal.io.table_writer import has_columns, write_table
from comodal.outputs import OutputFile, to_output, write_atomically
from comodal.progress import log
from comodal.report.figures import Figure
from comodal.report.page import Collapsible, Section, Titled, write_page
from comodal.storage import JsonObject

_MAX_EXPANDED_ROWS = 40
_MAX_EXPANDED_ROWS_BESIDE_FIGURES = 12
_MAX_PAGE_ROWS = 1000


@dataclass(frozen=True)
class ExperimentResult:
    """One of a paper's tables or figures.

    Attributes:
        title: What it shows.
        notes: Paragraphs: how to read it, the data and settings behind it, and what the paper reports.
        tables: By name. A figure's tables hold the numbers that it plots.
        figures: Plotly figures as dicts. The figures in a nested list are shown side by side.
    """

    title: str
    notes: Sequence[str]
    tables: Mapping[str, pl.DataFrame] = field(default_factory=dict)
    figures: Sequence[Figure | list[Figure]] = ()


@dataclass(frozen=True)
class MissingOption:
    """A placeholder for an experiment that cannot run without `option`."""

    option: str


type Experiment = Callable[[], ExperimentResult] | MissingOption


@dataclass(frozen=True)
class Reproduction:
    """One paper's experiments and their output. A later run replaces only the results that it recomputes.

    Attributes:
        directory: where the CSV files, the page and the cache go.
        name: the paper's name in commands and file names.
        title: the paper's title.
        departures: paragraphs on where the protocol departs from the paper's.
    """

    directory: OutputFile
    name: str
    title: str
    departures: Sequence[str]

    @cached_property
    def cache(self) -> ResultCache:
        return ResultCache(self.directory.path / "cells")

    def run(self, experiments: Mapping[str, Experiment], only: Iterable[str]) -> dict[str, ExperimentResult]:
        """Run and write the experiments in `only`, or else all that can run, in the paper's order.

        The page is written even if the run is interrupted.
        """
        if self.directory.path.is_file():
            raise ComodalError(f"{self.directory} is a file; give a directory for the results")
        results: dict[str, ExperimentResult] = {}
        try:
            for name, experiment in _select_experiments(experiments, only).items():
                log.info(f"running {name}")
                results[name] = experiment()
                self._write_result(list(experiments).index(name), name, results[name])
        finally:
            if results:
                self._write_page()
        return results

    def _write_result(self, index: int, name: str, result: ExperimentResult) -> None:
        """Write the CSV files, and cache the page's section for this run and later ones."""
        section_path = self.cache.directory / f"section-{self.name}-{index:02}.json"
        # A table's columns depend on the options, so a previous run's file is known by its cached section.
        previous_tables = (
            dict(json.loads(section_path.read_text())["tables"]) if section_path.exists() else {}
        )
        previous_columns = {title.partition(",")[0]: list(table) for title, table in previous_tables.items()}
        tables = {}
        for table_name, table in result.tables.items():
            suffix = "" if len(result.tables) == 1 else f"-{table_name}"
            file_name = f"{self.name}-{name}{suffix}.csv"
            output = self.directory.join(file_name)
            is_previous = output.path.is_file() and has_columns(
                previous_columns.get(file_name, []), output.path
            )
            write_table(table, to_output(output, force=is_previous))
            truncation = f", the first {_MAX_PAGE_ROWS:,} rows" if table.height > _MAX_PAGE_ROWS else ""
            tables[file_name + truncation] = table.head(_MAX_PAGE_ROWS).to_dict(as_series=False)
        section = {
            "title": name.replace("-", " ").capitalize(),
            "notes": [f"{result.title}. {result.notes[0]}", *result.notes[1:]],
            "figures": list(result.figures),
            "tables": list(tables.items()),
        }
        with write_atomically(section_path) as path:
            path.write_text(json.dumps(section, default=lambda array: array.tolist()))

    def _write_page(self) -> None:
        paths = sorted(self.cache.directory.glob(f"section-{self.name}-*.json"))
        sections = [_build_section(**json.loads(path.read_text())) for path in paths]
        write_page(
            self.directory.join(f"{self.name}.html"),
            self.title,
            [*sections, _build_section("Departures", self.departures)],
            subtitle="The paper's experiments, run again. Each section names its own data and settings. "
            "Accuracy, precision, recall and F1 are percentages.",
        )


def _select_experiments(
    experiments: Mapping[str, Experiment], only: Iterable[str]
) -> dict[str, Callable[[], ExperimentResult]]:
    requested = [only] if isinstance(only, str) else list(only)
    for name in requested:
        if name not in experiments:
            raise ComodalError(f"unknown experiment {name!r}; choose from {', '.join(experiments)}")
    selected = {}
    for name, experiment in experiments.items():
        if requested and name not in requested:
            continue
        if not isinstance(experiment, MissingOption):
            selected[name] = experiment
        elif requested:
            raise ComodalError(f"{name} needs {experiment.option}; give that, or leave {name} out")
        else:
            log.info(f"leaving out {name}, which needs {experiment.option}")
    return selected


def _build_section(
    title: str,
    notes: Sequence[str],
    figures: Sequence[Figure] = (),
    tables: Sequence[tuple[str, JsonObject]] = (),
) -> Section:
    max_rows = _MAX_EXPANDED_ROWS_BESIDE_FIGURES if figures else _MAX_EXPANDED_ROWS
    # The page rounds floats to one decimal, which would hide every difference in these columns.
    precise_columns = pl.selectors.ends_with("perplexity", "milliseconds")
    blocks = []
    for heading, columns in tables:
        table = pl.DataFrame(columns).with_columns(precise_columns.cast(pl.Decimal(scale=2), strict=False))
        blocks.append(Collapsible(heading, table) if table.height > max_rows else Titled(heading, table))
    return Section(title, notes[0], [*figures, *blocks, *notes[1:]])
