"""The commands that query a graph: words, labels, related and relations."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from comodal.cli.output import (
    TableOutput,
    Top,
    show,
)

if TYPE_CHECKING:
    from comodal.concepts.graph import ConceptGraph


GraphFile = Annotated[Path, Parameter(help="A graph made by learn.")]
MinCount = Annotated[int, Parameter(help="Exclude words that occur fewer times than this.")]
NoPhrases = Annotated[bool, Parameter(help="List single words only.")]
NamingScore = Annotated[
    str,
    Parameter(help="explain-away; or for single words, the paper's cross, label-side, word-side or prior."),
]


def words(
    graph: GraphFile,
    /,
    *labels: str,
    k: Top = 5,
    score: NamingScore = "explain-away",
    min_count: MinCount = 5,
    no_phrases: NoPhrases = False,
    output: TableOutput = None,
) -> None:
    """List the words and phrases that name each label.

    Columns: label, rank, word, probability.

    Example: comodal words household.comodal couch "teddy bear"

    Args:
        labels: The labels to name; all of them if none is given.
    """
    model = _load_graph(graph)
    show(model.words(labels or None, k=k, score=score, min_count=min_count, phrases=not no_phrases), output)


def labels(
    graph: GraphFile,
    /,
    *words: str,
    k: Top = 5,
    score: NamingScore = "explain-away",
    min_count: MinCount = 5,
    output: TableOutput = None,
) -> None:
    """List the labels that a word or phrase names.

    Columns: word, rank, label, probability.

    Example: comodal labels household.comodal sofa "teddy bear"

    Args:
        words: Words or phrases, in any letter case.
    """
    show(_load_graph(graph).labels(words, k=k, score=score, min_count=min_count), output)


def related(
    graph: GraphFile,
    /,
    *,
    word: str | None = None,
    label: str | None = None,
    k: Top = 10,
    score: str = "correlation",
    min_count: MinCount = 5,
    output: TableOutput = None,
) -> None:
    """List the words related to a word, or the labels related to a label.

    Columns: rank, name, weight.

    Example: comodal related household.comodal --word leash

    Args:
        word: List the words that occur near this one.
        label: List the labels that occur in scenes with this one.
        score: correlation, or paper for its Equation 1.
    """
    show(
        _load_graph(graph).related(word=word, label=label, k=k, score=score, min_count=min_count),
        output,
    )


def relations(
    graph: GraphFile,
    /,
    *labels: str,
    k: Top = 5,
    min_count: MinCount = 5,
    no_phrases: NoPhrases = False,
    output: TableOutput = None,
) -> None:
    """List each label's name, other names, narrower words and companions, and broader and narrower labels.

    Columns: label, relation, rank, name, score.

    Example: comodal relations household.comodal couch animal

    Args:
        labels: The labels to describe; all of them if none is given.
    """
    model = _load_graph(graph)
    show(model.relations(labels or None, k=k, min_count=min_count, phrases=not no_phrases), output)


def _load_graph(path: Path) -> ConceptGraph:
    from comodal.concepts.graph import ConceptGraph

    return ConceptGraph.load(path)
