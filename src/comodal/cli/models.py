"""The commands that write a file from either kind of model: `merge`, `export` and `report`."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from comodal.cli.inputs import InputOptions, read_labels
from comodal.cli.output import Force, RequiredOutput, show_metadata
from comodal.errors import ComodalError
from comodal.outputs import to_output
from comodal.progress import log


def merge(
    models: Annotated[list[Path], Parameter(consume_multiple=True)],
    /,
    *,
    output: Annotated[
        Path, Parameter(name=["--output", "-o"], help="The model to write; it may be an input.")
    ],
    force: Force = False,
) -> None:
    """Add up graphs, or updatable spaces, as if one run had seen all their inputs.

    Models that share scenes or items are refused.

    Example: comodal merge monday.comodal tuesday.comodal -o week.comodal

    Args:
        models: Graphs with the same settings, or updatable spaces of the same views.
    """
    to_output(output, force=force).check_unused()
    from comodal.api import models as library

    show_metadata(library.merge(models, output, force=force).info())


def export(
    model: Path,
    /,
    *,
    output: Annotated[RequiredOutput, Parameter(help="The directory to write into.")],
    k: Annotated[int, Parameter(name=["-k", "--top"])] = 10,
    min_count: int = 5,
    format: str = "csv",
    role: str | None = None,
    for_view: Annotated[str | None, Parameter(name="--for")] = None,
) -> None:
    """Write a graph as tables that networkx and Gephi open, or a space as ONNX, one graph a view.

    A graph's tables are lexicon, nodes and edges.

    Example: comodal export photos.comodal -o onnx

    Args:
        model: A graph or a space.
        k: For a graph, the strongest edges of each kind to keep for each node.
        min_count: For a graph, leave out words seen fewer times.
        format: For a graph, csv, jsonl, parquet or xlsx.
        role: For a space, query or gallery, as in transform.
        for_view: For a space's gallery role, the view that will query it.
    """
    from comodal.api.models import load
    from comodal.spaces.space import Space

    opened_model = load(model)
    if isinstance(opened_model, Space):
        paths = opened_model.export(output, role=role, for_view=for_view)
    elif role or for_view:
        raise ComodalError(f"{model} is a graph; --role and --for are for spaces")
    else:
        paths = opened_model.export(output, k=k, min_count=min_count, format=format)
    log.info(f"wrote {', '.join(map(str, paths))}")


def report(
    model: Path,
    /,
    *data: str,
    output: RequiredOutput,
    labels: Path | None = None,
    images: list[str] | None = None,
    texts: list[str] | None = None,
    pairs: list[Path] | None = None,
    title: str | None = None,
    min_count: int = 5,
    seed: int = 0,
    inputs: InputOptions | None = None,
) -> None:
    """Write an offline HTML report. It shows rows of data only if you give the data.

    Examples:
        comodal report graph.comodal scenes.jsonl -o graph.html
        comodal report photos.comodal image=a.parquet text=b.parquet --images photos/ -o photos.html

    Args:
        model: A graph or a space.
        data: For a graph, scene files. For a space, NAME=FILE of items that it was not fitted on.
        output: The .html file to write.
        labels: A table of id and label, or with --label-column, that colours a space's joint map.
        images: A directory of images named by id, for thumbnails; or NAME=DIRECTORY for each view.
        texts: A table of id and text, to show a space's items as their texts; or NAME=FILE for each view.
        pairs: A table of the correct id pairs, if ids differ by view. Repeatable.
        title: The page's heading; by default the model's file name.
        min_count: Leave out a graph's words that occur less often.
        seed: For the samples and the map.
    """
    from comodal.report import write_report
    from comodal.storage import ModelFile

    inputs = inputs or InputOptions()
    is_graph = ModelFile(model).kind == "graph"
    views = inputs.read_views(data) if data and not is_graph else None
    write_report(
        model,
        output,
        scenes=inputs.read_scenes(data) if data and is_graph else None,
        views=views,
        pairs=pairs,
        labels=read_labels(labels, inputs, inputs.label_column),
        images=_parse_preview_specs("--images", images, views or ()),
        texts=_parse_preview_specs("--texts", texts, views or ()),
        text_column=None if is_graph else ",".join(inputs.text_columns) or None,
        title=title,
        min_count=min_count,
        seed=seed,
    )
    log.info(f"wrote {output} ({output.path.stat().st_size / 1e6:.1f} MB)")


def _parse_preview_specs(
    option: str, specs: list[str] | None, views: Collection[str]
) -> Path | dict[str, Path] | None:
    """Parse one path, or a NAME=PATH for each of some `views`."""
    if not specs:
        return None
    parts = [spec.partition("=") for spec in specs]
    paths = {name: Path(path) for name, _, path in parts if path and name in views}
    if len(paths) == len(specs):
        return paths
    if len(specs) > 1 or ("=" in specs[0] and not Path(specs[0]).exists()):
        raise ComodalError(
            f"{option} takes one path, or NAME=PATH once for each of {list(views)}, but got {specs}"
        )
    return Path(specs[0])
