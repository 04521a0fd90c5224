"""`evaluate` for a space: its options, and the table that they select."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

from comodal.cli.inputs import CheckInputs, HubCorrection, InputOptions, read_labels
from comodal.cli.output import (
    DeviceName,
    escape_control_codes,
    show,
)
from comodal.errors import ComodalError, check_minimum
from comodal.outputs import OutputFile, StrPath

if TYPE_CHECKING:
    from comodal.storage import JsonObject

_SPACE_GROUP = Group("For a space", sort_key=2)


def _build_option(help: str, name: list[str] | None = None) -> Parameter:
    return Parameter(help=help, group=_SPACE_GROUP, name=name)


@Parameter(name="*")
@dataclass(kw_only=True)
class SpaceEvaluation:
    k: Annotated[
        list[int] | None,
        _build_option("A rank to score at; 1, 5 and 10 by default. Repeatable.", name=["-k", "--top"]),
    ] = None
    relevance: Annotated[
        Path | None,
        _build_option(
            "A table of query and item: precision, recall, F1 and nDCG from the first view to the second."
        ),
    ] = None
    classes: Annotated[
        Path | None, _build_option("A table of id and label: the same, where one class is relevant.")
    ] = None
    per_query: Annotated[bool, _build_option("With --relevance or --classes, give a row for each query.")] = (
        False
    )
    stress: Annotated[
        bool, _build_option("Give each view's stress and explained variance against dimension.")
    ] = False
    dim: Annotated[
        list[int] | None, _build_option("A dimension for --stress; powers of two by default. Repeatable.")
    ] = None
    sample: Annotated[int, _build_option("The maximum number of queries in a direction, or 0 for all.")] = (
        20_000
    )
    allow_training_items: Annotated[
        bool, _build_option("Score the items that the space was fitted on too.")
    ] = False
    check_inputs: Annotated[CheckInputs, Parameter(group=_SPACE_GROUP)] = True
    hub_correction: Annotated[HubCorrection, Parameter(group=_SPACE_GROUP)] = True
    device: Annotated[DeviceName, Parameter(group=_SPACE_GROUP)] = "cpu"

    def run(
        self,
        model: Path,
        data: tuple[str, ...],
        inputs: InputOptions,
        output: OutputFile | None,
        seed: int,
        pairs: list[str] | None,
    ) -> None:
        """Evaluate the space file `model` on `data`, a NAME=FILE for each view, and show the table."""
        from comodal.metrics.retrieval import RECALL_AT
        from comodal.spaces.space import Space

        table_paths = [path for path in (pairs, self.relevance, self.classes) if path is not None]
        is_geometry = self.stress or bool(self.dim)
        is_relevance = bool(self.relevance or self.classes)
        if len(table_paths) + is_geometry > 1:
            raise ComodalError("give only one of --pairs, --relevance, --classes and --stress")
        if self.per_query and not is_relevance:
            raise ComodalError("--per-query goes with --relevance or --classes")
        if not data and (pairs or self != SpaceEvaluation()):
            raise ComodalError("these options need test data; give each view as NAME=FILE")
        check_minimum("--sample", self.sample, 0)
        space = Space.load(model)
        if not data and "forecast" in space.record:
            show_forecast(space.record["forecast"], output)
            return
        options: dict[str, Any] = {
            "k": self.k or RECALL_AT,
            "hub_correction": self.hub_correction,
            "sample": self.sample or None,
            "seed": seed,
            "allow_training_items": self.allow_training_items,
            "check_inputs": self.check_inputs,
            "device": self.device,
        }
        if not data:
            table = space.evaluate()
        elif is_geometry:
            table = space.evaluate_geometry(inputs.read_views(data), dims=self.dim, seed=seed)
        elif is_relevance:
            table = space.summarize_relevance(
                [inputs.read_view(spec) for spec in data],
                relevance=self.relevance,
                classes=read_labels(self.classes, inputs, inputs.label_column),
                per_query=self.per_query,
                **options,
            )
        else:
            table = space.evaluate(inputs.read_views(data), pairs=pairs, **options)
        show(table, output)


def show_forecast(forecast: JsonObject, output: StrPath | None = None) -> None:
    """Print the `forecast` of a space's record: a row for each strategy, then the advice; or write it."""
    import polars as pl

    rows = forecast["strategies"]
    table = pl.DataFrame(rows, infer_schema_length=None)
    if output is not None:
        show(table, output)
        return
    heading = (
        f"Forecast from {forecast['old']!r} to {forecast['new']!r}: nDCG@10 of {forecast['queries']} "
        f"against {forecast['relevance']}, with paired 95% intervals."
    )
    print(escape_control_codes(heading), end="\n\n")
    table = table.select("strategy", "documents", "queries")
    columns = {"nDCG@10": [f"{row['ndcg@10']:7.1f}" for row in rows]}
    for baseline in ("old", "new"):
        columns[f"minus {baseline}"] = [_format_difference(row, baseline) for row in rows]
    show(table.with_columns(pl.Series(name, cells) for name, cells in columns.items() if any(cells)))
    print()
    for row in rows:
        if "reembedded_percent" in row:
            print(f"Re-embedded documents take {row['reembedded_percent']:.0f}% of the half index's top ten.")
    print(escape_control_codes(f"Advice: {forecast['advice']}."))


def _format_difference(row: JsonObject, baseline: str) -> str:
    if f"minus_{baseline}" not in row or row["strategy"] == f"{baseline} encoder":
        return ""
    return (
        f"{row[f'minus_{baseline}']:+5.1f} ({row[f'{baseline}_low']:+.1f} to {row[f'{baseline}_high']:+.1f})"
    )
