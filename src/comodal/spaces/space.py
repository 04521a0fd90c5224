"""The public interface of a fitted space. Every fitting method, and a graph's `embed`, returns one.

Modules that need polars are imported at their first use, so that `transform` needs only NumPy.
"""

from __future__ import annotations  # `inspect.signature` would evaluate the type-only imports

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from comodal.compute.devices import Device
from comodal.data.view_writer import write_view
from comodal.errors import ComodalError
from comodal.io.inputs import LabelsLike, PairsLike, ViewLike, ViewsLike, to_labels, to_pair_tables, to_pairs
from comodal.metrics.retrieval import RECALL_AT
from comodal.outputs import StrPath, to_output
from comodal.progress import log, track_progress
from comodal.spaces.analysis.interface import MultiViewSpace
from comodal.spaces.arguments import (
    ReadKeywords,
    drop_ids,
    is_one_row,
    is_valid_float_row,
    open_raw_view,
    open_search_views,
    open_view,
    open_views,
    split_named_view,
)
from comodal.spaces.onnx_export import export_onnx
from comodal.spaces.projected_view import NamedView
from comodal.spaces.querying.searchable_space import SearchableSpace
from comodal.spaces.roles import (
    build_transform_metadata,
    get_output_width,
    is_transformed_file,
    resolve_format,
)
from comodal.spaces.serialization import read_space, write_space

if TYPE_CHECKING:
    import polars as pl

    from comodal.spaces.classification import Classification

MAX_QUERIES = 20_000


class Space(SearchableSpace, MultiViewSpace):
    """Maps from several views into one space, where cosine compares items across them.

    A view's data is a path, a frame, an array, a tensor, a sparse matrix or a `View`. `read_options` are
    those of `read_view`, or dicts by view name. `check_inputs=False` accepts rows unlike the training rows.
    `device` is cpu, cuda or cuda:N. Queries and galleries are `{view: data}`.

    A space comes from `Aligner`, `fit`, `ConceptGraph.embed` or `load`. Its `record` says how it was made.
    """

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """Write the space atomically, and an updatable one's state to PATH.state.

        A model at `path` is replaced. Any other file is replaced only with `force`.
        """
        write_space(self, to_output(path, force=force))

    @classmethod
    def load(cls, path: StrPath) -> Space:
        """Open a saved space. Its items and its state are read only when they are used."""
        return read_space(path, cls)

    def transform(
        self,
        view: str,
        data: ViewLike | None,
        *,
        role: str | None = None,
        for_view: str | None = None,
        device: str = "cpu",
        **read_options: Unpack[ReadKeywords],
    ) -> np.ndarray:
        """Return one view's rows as float32 vectors in the space. A missing row stays all NaN.

        Args:
            view: the view that the rows belong to.
            data: the rows. One 1-D row gives a 1-D vector, and None gives the items that the space carries.
            role: "query" or "gallery", for vectors whose inner products are the scores of `search`.
            for_view: the view that will query a gallery, if the space has more than two.
        """
        has_default_options = role is None and for_view is None and device == "cpu" and not read_options
        # The general path would double the latency of one row.
        if has_default_options and type(data) is np.ndarray and is_valid_float_row(self, view, data):
            vectors = self.projections[view](data.reshape(1, -1))
            return vectors[0] if data.ndim == 1 else vectors
        projected = open_raw_view(self, view, data, read_options, device)
        vectors = projected.read_vectors(resolve_format(self, view, role, for_view))
        return vectors[0] if is_one_row(data) else vectors

    def transform_blocks(
        self,
        view: str,
        data: ViewLike | None,
        *,
        role: str | None = None,
        for_view: str | None = None,
        device: str = "cpu",
        **read_options: Unpack[ReadKeywords],
    ) -> Iterator[np.ndarray]:
        """Yield `transform` a block of rows at a time. BLAS's threads are limited until the iterator ends."""
        projected = open_raw_view(self, view, data, read_options, device)
        return projected.iter_blocks(resolve_format(self, view, role, for_view))

    def transform_to_file(
        self,
        view: str,
        data: ViewLike | None,
        output: StrPath,
        *,
        force: bool = False,
        role: str | None = None,
        for_view: str | None = None,
        device: str = "cpu",
        **read_options: Unpack[ReadKeywords],
    ) -> None:
        """Stream `transform` to a .npy, .npz or .parquet file that `search` recognises as transformed.

        Without `force`, an existing file is replaced only if it holds transformed vectors.
        """
        projected = open_raw_view(self, view, data, read_options, device)
        vector_format = resolve_format(self, view, role, for_view)

        def iter_tracked_blocks() -> Iterator[np.ndarray]:
            with track_progress("Transforming", total=len(projected)) as progress_bar:
                for block in projected.iter_blocks(vector_format):
                    yield block
                    progress_bar.update(len(block))

        metadata = build_transform_metadata(self, view, vector_format)
        output = to_output(output, data, read_options, force=force)
        output.check_replaceable(is_transformed_file)
        write_view(output, iter_tracked_blocks(), ids=projected.data.ids, role=metadata)
        log.info(f"wrote {len(projected):,} vectors of {get_output_width(self, role):,} values to {output}")

    def match(
        self, views: ViewsLike, *, hub_correction: bool = True, **read_options: Unpack[ReadKeywords]
    ) -> pl.DataFrame:
        """Match two views' items one to one, for the greatest total cosine.

        The table has a column of ids for each view, and score. Every item of the smaller view is matched.
        The product of the two sizes is limited to 400 million, such as 20,000 items in each.
        """
        from comodal.spaces.matching import match_views

        return match_views(open_views(self, views, read_options), hub_correction)

    def evaluate(
        self,
        views: ViewsLike | None = None,
        *,
        pairs: PairsLike | None = None,
        allow_training_items: bool = False,
        k: int | Iterable[int] = RECALL_AT,
        hub_correction: bool = True,
        sample: int | None = MAX_QUERIES,
        seed: int = 0,
        device: str = "cpu",
        **read_options: Unpack[ReadKeywords],
    ) -> pl.DataFrame:
        """Measure how well each view retrieves its partners in each other: a row a direction, then the mean.

        Args:
            views: test data by view, paired as in fitting. Without it, the held-out table from the fit.
            pairs: a table of the correct id pairs, or a list of tables, if the views do not share ids.
            allow_training_items: score the items that the space was fitted on, instead of leaving them out.
            k: the ranks at which to compute recall.
            hub_correction: as in `search`.
            sample: the maximum number of queries in a direction, or None for all. The gallery is not sampled.
            seed: for that sample, and for the confidence interval.
        """
        from comodal.spaces.evaluation import retrieval

        if views is None:
            directions = self.record.get("held_out", {}).get("directions")
            if not directions:
                raise ComodalError("this space records no held-out scores; give test views, as in NAME=FILE")
            return retrieval.build_direction_table(directions)
        projected = open_views(self, views, read_options, Device(device))
        pair_table = None if pairs is None else to_pair_tables(pairs, projected)
        options = retrieval.EvaluationOptions(
            retrieval.validate_ks(k), hub_correction, sample, seed, allow_training_items
        )
        return retrieval.evaluate_retrieval(projected, pair_table, options)

    def evaluate_relevance(
        self,
        queries: NamedView,
        gallery: NamedView | None = None,
        *,
        relevance: PairsLike | None = None,
        classes: LabelsLike | None = None,
        label_column: str | None = None,
        allow_training_items: bool = False,
        k: int | Iterable[int] = RECALL_AT,
        hub_correction: bool = True,
        sample: int | None = MAX_QUERIES,
        seed: int = 0,
        device: str = "cpu",
        **read_options: Unpack[ReadKeywords],
    ) -> pl.DataFrame:
        """Return precision, recall, F1 and nDCG as percentages, with a row for each k and query.

        Args:
            queries: as in `search`.
            gallery: as in `search`. Without it, each query searches the other queries.
            relevance: a table of query and item, with an optional relevance column where 0 means no.
            classes: instead, labels as `classify` takes them. An item is relevant to queries of its class.
            label_column: the column of `classes` that holds the labels, if it has no conventional name.
            allow_training_items, k, hub_correction, sample, seed: as in `evaluate`.
        """
        from comodal.spaces.evaluation.relevance import evaluate_relevance
        from comodal.spaces.evaluation.retrieval import EvaluationOptions, validate_ks

        views = [split_named_view(self, queries, "queries")]
        if gallery is not None:
            views.append(split_named_view(self, gallery, "gallery"))
        projected = open_search_views(self, views, read_options, Device(device))
        pairs = None if relevance is None else to_pairs(relevance, dict(views))
        labels = _convert_labels(classes, label_column, read_options)
        options = EvaluationOptions(validate_ks(k), hub_correction, sample, seed, allow_training_items)
        return evaluate_relevance(projected[0], projected[-1], pairs, labels, options)

    def summarize_relevance(
        self,
        views: ViewsLike | Iterable[tuple[str, ViewLike]],
        *,
        relevance: PairsLike | None = None,
        classes: LabelsLike | None = None,
        label_column: str | None = None,
        per_query: bool = False,
        allow_training_items: bool = False,
        k: int | Iterable[int] = RECALL_AT,
        hub_correction: bool = True,
        sample: int | None = MAX_QUERIES,
        seed: int = 0,
        device: str = "cpu",
        **read_options: Unpack[ReadKeywords],
    ) -> pl.DataFrame:
        """Return the means of `evaluate_relevance` for each direction and k, or its rows with `per_query`.

        `views` is a dict, or (name, data) pairs in which a name may repeat. With `relevance` the first view
        queries the second. With `classes` each queries every other. A single view queries itself.
        """
        from comodal.spaces.evaluation.relevance import evaluate_directions
        from comodal.spaces.evaluation.retrieval import EvaluationOptions, validate_ks

        named_data = views.items() if isinstance(views, Mapping) else views
        projected = [open_view(self, name, data, read_options, Device(device)) for name, data in named_data]
        pairs = None if relevance is None else to_pairs(relevance, [view.name for view in projected])
        labels = _convert_labels(classes, label_column, read_options)
        options = EvaluationOptions(validate_ks(k), hub_correction, sample, seed, allow_training_items)
        return evaluate_directions(projected, pairs, labels, options, per_query)

    def evaluate_geometry(
        self,
        views: ViewsLike,
        *,
        dims: Iterable[int] | None = None,
        seed: int = 0,
        **read_options: Unpack[ReadKeywords],
    ) -> pl.DataFrame:
        """Measure what each view loses on its top principal axes, for each of `dims` (powers of two).

        `explained_variance` is a percentage. `stress` compares distances on those axes with the view's own,
        and `space_stress` does so for as many of the space's axes. Large views are sampled.
        """
        from comodal.spaces.evaluation.geometry import evaluate_geometry

        return evaluate_geometry(
            open_views(self, views, {"check_inputs": False, **read_options}).values(), dims, seed
        )

    def classify(
        self,
        views: ViewsLike,
        *,
        prompts: NamedView | None = None,
        labels: LabelsLike | None = None,
        label_column: str | None = None,
        test: ViewsLike | None = None,
        test_labels: LabelsLike | None = None,
        test_share: float | None = None,
        groups: LabelsLike | None = None,
        hub_correction: bool = True,
        seed: int = 0,
        **read_options: Unpack[ReadKeywords],
    ) -> Classification:
        """Classify items from class prompts, or else from labelled items, which may be in other views.

        Args:
            views: the items, in one or more views.
            prompts: {view: vectors} whose ids are the classes. A class may have several.
            labels: a table of id and label, a mapping, or a sequence in the items' order. With `prompts`
                they are used only for the metrics.
            label_column: the column of labels in a table, if it has no conventional name.
            test: the items to predict, in the same views or others. The option `ids` does not apply to them.
            test_share: without `test`, the fraction of each class to hold out. By default it is a fifth,
                and fewer than 500 labelled items are cross-validated instead.
            test_labels: their labels, unless `labels` has them by id.
            groups: labelled items to hold out together, such as one patient's samples, as `fit` takes them.
            hub_correction: as in `search`, for prompts.
            seed: for the split and the network.
        """
        from comodal.spaces.classification import classify_supervised, classify_zero_shot

        projected = open_views(self, views, read_options)
        label_table = _convert_labels(labels, label_column, read_options)
        if prompts is None:
            test_views = None if test is None else open_views(self, test, drop_ids(read_options))
            test_table = _convert_labels(test_labels, label_column, read_options)
            group_table = None if groups is None else to_labels(groups, kind="group")
            return classify_supervised(
                projected, label_table, test_views, test_table, test_share, group_table, seed
            )
        if groups is not None:
            raise ComodalError("prompts need no training, so there is no split; omit the groups")
        if test is not None or test_labels is not None:
            raise ComodalError(
                "prompts need no training, so there is no test set; give the items as the views"
            )
        prompt_view = open_view(self, *split_named_view(self, prompts, "prompts"), read_options)
        return classify_zero_shot(projected, prompt_view, label_table, hub_correction)

    def export(
        self, folder: StrPath, *, role: str | None = None, for_view: str | None = None, force: bool = False
    ) -> list[Path]:
        """Write each view's `transform` as an ONNX graph, VIEW.onnx or VIEW.ROLE.onnx; return the paths.

        Without `force`, a file is replaced only if an earlier export wrote it.
        """
        return export_onnx(self, to_output(folder, force=force), role, for_view)


def _convert_labels(
    labels: LabelsLike | None, label_column: str | None, read_options: ReadKeywords
) -> pl.DataFrame | None:
    if labels is None:
        return None
    id_column = read_options.get("id_column")
    return to_labels(
        labels, id_column=id_column if isinstance(id_column, str) else None, label_column=label_column
    )
