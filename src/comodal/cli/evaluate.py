"""The `evaluate` command, which measures either kind of model."""

from pathlib import Path

from comodal.cli.graph.evaluate import GraphEvaluation
from comodal.cli.inputs import InputOptions, get_provided_options
from comodal.cli.output import (
    TableOutput,
)
from comodal.cli.space.evaluate import SpaceEvaluation
from comodal.errors import ComodalError, check_minimum


def evaluate(
    model: Path,
    /,
    *data: str,
    output: TableOutput = None,
    pairs: list[str] | None = None,
    seed: int = 0,
    graph: GraphEvaluation | None = None,
    space: SpaceEvaluation | None = None,
    inputs: InputOptions | None = None,
) -> None:
    """Measure a graph's naming or tagging, or a space's retrieval.

    Without test items, a space gives the held-out scores from its fit.

    A graph's main columns are score, group, labels and top1 to top5. --curve adds scenes, known_labels and
    known_words. --tagging gives label, scenes, threshold, precision, recall, coverage, average_precision and
    precision_at_1. --zero-shot gives method, accuracy, deviation, perplexity, pool, whole_pool and
    whole_pool_accuracy.

    A space's main columns are from, to, median_rank, mrr, R@k, mean_recall, low, high and chance. --classes
    and --relevance give k, precision, recall, f1, chance and ndcg. --stress gives dimension,
    explained_variance, stress and space_stress.

    Example:
        comodal evaluate graph.comodal --score all
        comodal evaluate graph.comodal test.jsonl --tagging
        comodal evaluate photos.comodal image=test-photos.npy text=test-captions.npy

    Args:
        model: A graph or a space.
        data: For a space, NAME=FILE of test items. For a graph's --tagging or --curve, scene files.
        pairs: For a space, a table of the correct id pairs, if ids differ by view; repeatable. For a
            graph, how many pairs a zero-shot trial hides: 20 by default.
        seed: For random trials and resampling.
    """
    from comodal.storage import ModelFile

    check_minimum("seed", seed, 0)
    kind = ModelFile(model).kind
    if get_provided_options(space if kind == "graph" else graph):
        raise ComodalError(
            f"{model} is a {kind}, but some of these options are for the other kind of model; see --help"
        )
    evaluation = (graph or GraphEvaluation()) if kind == "graph" else (space or SpaceEvaluation())
    evaluation.run(model, data, inputs or InputOptions(), output, seed, pairs)
