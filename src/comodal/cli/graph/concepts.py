"""The `embed` and `match` commands."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from comodal.cli.inputs import CheckInputs, HubCorrection, ViewOptions
from comodal.cli.output import (
    ModelOutput,
    TableOutput,
    show,
    show_metadata,
)
from comodal.concepts.embedding.options import EmbeddingOptions
from comodal.errors import ComodalError

EmbeddingFlags = Annotated[
    EmbeddingOptions | None, Parameter(name="*", group=Group("A graph's concept vectors", sort_key=5))
]


def embed(graph: Path, /, *, output: ModelOutput, options: EmbeddingFlags = None) -> None:
    """Turn a graph's labels and words into a space with the views `label` and `word`.

    Example:
        comodal embed household.comodal -o concepts.comodal
        comodal search concepts.comodal --queries label --gallery word

    Args:
        graph: A graph made by `learn`.
    """
    output.check_unused()
    from comodal.concepts.graph import ConceptGraph

    options = options or EmbeddingOptions()
    space = ConceptGraph.load(graph).embed(**asdict(options))
    space.save(output)
    item_counts = {f"{view}s": len(items) for view, items in space.items.items()}
    show_metadata({"method": options.method, **item_counts, "dimension": space.dim, **space.record["chosen"]})


def match(
    model: Path,
    /,
    *views: str,
    labels: Path | None = None,
    words: Path | None = None,
    output: TableOutput = None,
    hub_correction: HubCorrection = True,
    check_inputs: CheckInputs = True,
    options: EmbeddingFlags = None,
    inputs: ViewOptions | None = None,
) -> None:
    """Match labels to words, or two sets of vectors, one to one. All of the shorter list is matched.

    Columns: label, word and score for a graph; each view's name and score for a space.

    Example:
        comodal match household.comodal --labels labels.txt --words words.txt
        comodal match digits.comodal top=top-test.npz bottom=bottom-test.npz

    Args:
        model: A graph, or a space.
        views: For a space: two views, each as NAME=FILE.
        labels: For a graph: a file with one label a line.
        words: For a graph: a file with one word a line.
    """
    from comodal.storage import ModelFile

    options = options or EmbeddingOptions()
    if ModelFile(model).kind == "graph":
        if views or labels is None or words is None:
            raise ComodalError(f"{model} is a graph; give --labels FILE and --words FILE, and no views")
        from comodal.concepts.graph import ConceptGraph

        table = ConceptGraph.load(model).match(labels, words, **asdict(options))
    else:
        if len(views) != 2 or labels or words or options.method == "paper" or options.dim:
            raise ComodalError(f"{model} is a space; give two views as NAME=FILE, and no graph's options")
        from comodal.spaces.space import Space

        views_by_name = (inputs or ViewOptions()).read_views(views)
        table = Space.load(model).match(
            views_by_name, hub_correction=hub_correction, check_inputs=check_inputs
        )
    show(table, output)
