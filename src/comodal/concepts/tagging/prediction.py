"""Tag scenes: list the likeliest labels of each, a batch at a time."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from comodal.compute.top_k import select_top_k
from comodal.concepts.counting.counts import MIN_COUNT, Counts
from comodal.concepts.tagging.tagger import Tagger
from comodal.errors import ComodalError, check_minimum
from comodal.io.inputs import ScenesLike, is_path, to_scenes
from comodal.progress import log, track_progress

TAG_SCHEMA = pl.Schema({"id": pl.String, "label": pl.String, "score": pl.Float64})


def tag(counts: Counts, scenes: ScenesLike | Iterable[str], **options: Any) -> pl.DataFrame:
    """Return the batches of `tag_batches` as one table."""
    return pl.concat(tag_batches(counts, scenes, **options))


def tag_batches(
    counts: Counts,
    scenes: ScenesLike | Iterable[str],
    *,
    k: int = 5,
    min_score: float = 0.0,
    min_count: int = MIN_COUNT,
    **read_options: object,
) -> Iterator[pl.DataFrame]:
    """Yield each scene's `k` likeliest labels, best first: id, label, score, and for several inputs, file.

    A score is the probability that the scene has the label. The scenes' labels are never read, and a scene
    without a known word gets no row.

    Args:
        counts: The graph's counts.
        scenes: Paths, a frame or dicts; or a text, or a list or column of texts. A string is a text, unless
            it names an existing file or there are `read_options`.
        k: The maximum number of labels for a scene.
        min_score: Leave out labels with a lower score.
        min_count: Ignore words that occur less often in the graph.
        read_options: The fields of `SceneReadOptions`.
    """
    check_minimum("k", k, 1)
    if not 0 <= min_score <= 1:
        raise ComodalError(f"min_score must be from 0 to 1, got {min_score}")
    wrapped_scenes = _wrap_texts(scenes, has_read_options=bool(read_options))
    batches = to_scenes(wrapped_scenes, single_pass=True, **read_options)
    model = Tagger(counts, min_count)
    scene_count = tagged_count = 0
    file_schema: dict[str, pl.DataType] = {}
    with track_progress("tagging", unit="scenes") as progress:
        for batch in batches:
            file_schema = {"file": pl.String()} if "file" in batch else {}
            select_tags = partial(_select_tags, model.labels, batch.select("id", *file_schema), k)
            if blocks := list(model.map_probabilities(select_tags, batch["texts"])):
                tables, row_counts = zip(*blocks, strict=True)
                tagged_count += sum(row_counts)
                yield pl.concat(tables).filter(pl.col("score") >= min_score)
            scene_count += batch.height
            progress.update(batch.height)
    if not tagged_count:
        yield pl.DataFrame(schema=TAG_SCHEMA | file_schema)
    if untagged_count := scene_count - tagged_count:
        log.warning(
            f"{untagged_count:,} of {scene_count:,} scenes have no word that the graph knows, so no tags"
        )


def _wrap_texts(data: Any, *, has_read_options: bool) -> ScenesLike:
    """Convert bare texts in `data` to scenes. Paths and other scenes are returned unchanged."""
    if hasattr(data, "to_frame"):
        return data.to_frame("text")
    items = [data] if isinstance(data, str) else data
    if not isinstance(items, list | tuple | np.ndarray):
        return data
    # `Path.is_file` would raise on a text that is too long for a file name.
    if all(is_path(item) and (has_read_options or os.path.isfile(item)) for item in items):  # noqa: PTH113
        return list(items)
    return [{"text": item} if isinstance(item, str) else item for item in items]


def _select_tags(
    labels: pl.Series, ids: pl.DataFrame, k: int, rows: np.ndarray, probabilities: np.ndarray
) -> tuple[pl.DataFrame, int]:
    """Return the `k` best tags of the scenes `ids[rows]`, and the number of those scenes."""
    top_k = select_top_k(probabilities, k)
    scores = pl.Series("score", top_k.values, pl.Float64)
    tags = ids[rows[top_k.rows]].select("id", labels.gather(top_k.columns), scores, pl.exclude("id"))
    return tags, len(rows)
