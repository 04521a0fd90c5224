"""`write_report`: from a model, and optionally its data, to an HTML file."""

import os
from pathlib import Path
from typing import Any

from comodal.api.models import load
from comodal.compute.threads import limit_blas_threads
from comodal.concepts.counting.counts import MIN_COUNT
from comodal.concepts.graph import ConceptGraph
from comodal.errors import ComodalError, check_minimum, import_optional
from comodal.io.inputs import (
    LabelsLike,
    PairsLike,
    ScenesLike,
    ViewsLike,
    to_labels,
    to_pair_tables,
    to_scenes,
    to_views,
)
from comodal.outputs import StrPath, to_output
from comodal.report.page import check_page_path, write_page
from comodal.report.previews import PreviewsLike, PreviewSources
from comodal.spaces.space import Space


@limit_blas_threads()
def write_report(
    model: ConceptGraph | Space | StrPath,
    output: StrPath,
    *,
    scenes: ScenesLike | None = None,
    views: ViewsLike | None = None,
    pairs: PairsLike | None = None,
    labels: LabelsLike | None = None,
    images: PreviewsLike | None = None,
    texts: PreviewsLike | None = None,
    title: str | None = None,
    min_count: int = MIN_COUNT,
    seed: int = 0,
    force: bool = False,
    **read_options: Any,
) -> Path:
    """Write a model's report: one HTML file that works offline. It shows rows only of the data passed here.

    Args:
        model: a graph or a space, or its file.
        output: the file to write, which ends in .html.
        scenes: for a graph: paths, a frame or dicts. They add the learning curve, suggested fixes,
            duplicates and confusions.
        views: for a space: {view: path, frame or array}, preferably of items that it was not fitted on.
            They add recall, the joint map, stress, the views before and after alignment, and example queries.
        pairs: a table of the correct id pairs, or a list of tables, if the views do not share ids.
        labels: for a space: labels as `classify` takes them, which colour the joint map.
        images: a directory of images named by id, for thumbnails of the scenes or items shown.
        texts: for a space: a table of id and text, as `encode` takes it, to show items as their texts.
            Like `images`, it serves the view that it fits best, or is given as {view: source}.
        title: the page's heading; by default the model's file name.
        min_count: a graph's words that occur less often are omitted, except in the quoted `scenes`.
        seed: for the samples and the map.
        force: replace `output` even if it is not an earlier report.
        read_options: the options of `read_scenes` for `scenes`, or of `read_view` for `views`. For a space,
            `text_column` is the column of `texts`, and `label_column` that of `labels`.
    """
    output = to_output(output, model, scenes, views, pairs, labels, texts, force=force)
    check_page_path(output)
    check_minimum("min_count", min_count, 1)
    check_minimum("seed", seed, 0)
    if images is not None:
        import_optional("PIL", "media")
    if isinstance(model, str | os.PathLike):
        title = title or Path(model).name
        model = load(model)
    if isinstance(model, ConceptGraph):
        from comodal.report.graph.sections import build_graph_page

        _reject_arguments(
            "a graph's report takes scenes", views=views, pairs=pairs, labels=labels, texts=texts
        )
        if scenes is None:
            _reject_arguments("give the scenes as well", images=images, **read_options)
        else:
            scenes = to_scenes(scenes, **read_options)
        page = build_graph_page(model, scenes, images, min_count, seed)
    elif isinstance(model, Space):
        from comodal.report.space.sections import build_space_page

        _reject_arguments("a space's report takes views, as in NAME=FILE", scenes=scenes)
        text_column = read_options.pop("text_column", None)
        label_column = read_options.pop("label_column", None)
        label_table = None if labels is None else to_labels(labels, label_column=label_column)
        if views is None:
            hint = "give the views as well, as in NAME=FILE"
            _reject_arguments(hint, pairs=pairs, labels=labels, images=images, texts=texts, **read_options)
        else:
            views = to_views(views, **read_options)
            pairs = None if pairs is None else to_pair_tables(pairs, views)
        page = build_space_page(
            model, views, pairs, label_table, PreviewSources(images, texts, text_column), seed
        )
    else:
        raise ComodalError(
            f"a report is of a graph or a space, got {type(model).__name__}; for an Aligner, give its space_"
        )
    page["title"] = title or page["title"]
    return write_page(output, **page)


def _reject_arguments(hint: str, /, **arguments: object) -> None:
    """Raise ComodalError for the first of `arguments` that is not None."""
    for name, value in arguments.items():
        if value is not None:
            raise ComodalError(f"this report has no use for {name}; {hint}")
