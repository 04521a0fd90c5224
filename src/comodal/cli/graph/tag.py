"""The `tag` command."""

from pathlib import Path

from comodal.cli.inputs import SceneOptions
from comodal.cli.output import TableOutput, Top, show
from comodal.errors import ComodalError


def tag(
    graph: Path,
    /,
    *scenes: str,
    text: list[str] | None = None,
    k: Top = 5,
    min_score: float = 0.0,
    min_count: int = 5,
    output: TableOutput = None,
    inputs: SceneOptions | None = None,
) -> None:
    """Predict the labels that texts imply, each with its probability.

    Columns: id, label, score.

    Example:
        comodal tag household.comodal scenes.jsonl -k 3 -o tags.csv

    Args:
        graph: A graph made by `learn`.
        scenes: Files of scenes or of texts. Any labels in them are ignored.
        text: A text to tag, instead of files. Repeatable.
        min_score: Leave out labels with a lower probability.
        min_count: Ignore words that occur less often in the graph.
    """
    from comodal.concepts.counting.counts import Counts
    from comodal.concepts.tagging import tag_batches

    inputs = inputs or SceneOptions()
    if bool(text) == bool(scenes):
        raise ComodalError("give the texts in one way: as scene files, or with --text")
    counts = Counts.load(graph)
    data = [{"id": value, "text": value} for value in text] if text else inputs.read_scenes(scenes)
    show(tag_batches(counts, data, k=k, min_score=min_score, min_count=min_count), output)
