"""The `learn` command."""

import gc
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from comodal.cli.inputs import SceneOptions
from comodal.cli.output import (
    ModelOutput,
)

_GC_THRESHOLD = 200_000


def learn(
    scenes: Annotated[list[Path], Parameter(consume_multiple=True)],
    /,
    *,
    output: ModelOutput,
    update: bool = False,
    window: int | None = None,
    no_phrases: bool = False,
    no_tagger: bool = False,
    tokenizer: str | None = None,
    scheduler: str | None = None,
    checkpoint_every: float = 30,
    inputs: SceneOptions | None = None,
) -> None:
    """Count scenes into a concept graph, and train its tagger.

    If a run is stopped, the same command resumes from its last checkpoint.

    Example: comodal learn scenes.jsonl -o graph.comodal

    Args:
        scenes: Scene files: JSON Lines, tables, or published annotations.
        update: Add to the graph, with its stored settings, skipping files that it has counted.
        window: Words in a co-occurrence window; 10 for a new graph.
        no_phrases: Do not count adjacent word pairs, so names are single words.
        no_tagger: Keep no sample of scenes and train no classifier, so `tag` works from the counts alone.
        tokenizer: default, nltk for the paper's tokens, or legacy to merge with a format-1 graph.
        scheduler: The address of a Dask scheduler, whose workers read and count the files.
        checkpoint_every: Seconds between checkpoints.
    """
    if not update:
        output.check_unused("--update to add to it, --force to replace it")
    # Counting allocates millions of short-lived objects and no cycles. Collections took 4% of its time.
    gc.set_threshold(_GC_THRESHOLD)
    from comodal.api.learn import learn as learn_graph

    learn_graph(
        (inputs or SceneOptions()).read_scenes(scenes),
        output,
        update=update,
        force=output.force,
        window=window,
        phrases=False if no_phrases else None,
        tagger=not no_tagger,
        tokenizer=tokenizer,
        scheduler=scheduler,
        checkpoint_every=checkpoint_every,
    )
