"""The methods of `Space` that combine several views of each item."""

from __future__ import annotations  # `inspect.signature` would evaluate the type-only imports

from typing import TYPE_CHECKING, Unpack

import numpy as np

from comodal.data.view import View
from comodal.data.view_writer import write_view
from comodal.io.inputs import PairsLike, ViewsLike
from comodal.outputs import StrPath, to_output
from comodal.progress import log
from comodal.spaces.arguments import ReadKeywords, open_views
from comodal.spaces.fitted_space import FittedSpace
from comodal.spaces.roles import PROJECTED_FORMAT, build_transform_metadata, is_transformed_file

if TYPE_CHECKING:
    import polars as pl

    from comodal.spaces.analysis.prediction import Prediction


class MultiViewSpace(FittedSpace):
    """`views` are paired by id, by position or by the table `pairs`, and an item may lack any of them."""

    def transform_joint(
        self, views: ViewsLike, *, pairs: PairsLike | None = None, **read_options: Unpack[ReadKeywords]
    ) -> View:
        """Return one unit vector an item, with its id: the mean direction of the views that it has."""
        from comodal.spaces.analysis.items import index_items, iter_joint_vectors

        items = index_items(open_views(self, views, read_options), pairs)
        return View(np.vstack([*iter_joint_vectors(items, self.dim)]), items.ids, "the joint vectors")

    def transform_joint_to_file(
        self,
        views: ViewsLike,
        output: StrPath,
        *,
        pairs: PairsLike | None = None,
        force: bool = False,
        **read_options: Unpack[ReadKeywords],
    ) -> None:
        """Stream `transform_joint` to a file, as `transform_to_file` does."""
        from comodal.spaces.analysis.items import index_items, iter_joint_vectors

        output = to_output(output, views, pairs, read_options, force=force)
        output.check_replaceable(is_transformed_file)
        items = index_items(open_views(self, views, read_options), pairs)
        metadata = build_transform_metadata(self, "+".join(sorted(views)), PROJECTED_FORMAT)
        write_view(output, iter_joint_vectors(items, self.dim), ids=items.ids, role=metadata)
        log.info(f"wrote {items.count:,} joint vectors of {self.dim:,} values to {output}")

    def predict(
        self,
        views: ViewsLike,
        target: str,
        *,
        pairs: PairsLike | None = None,
        **read_options: Unpack[ReadKeywords],
    ) -> Prediction:
        """Return `values`, the columns of the view `target` in its own units, and their held-out `scores`."""
        import polars as pl

        from comodal.spaces.analysis.items import index_items
        from comodal.spaces.analysis.prediction import Prediction, Predictor

        predictor = Predictor.open(self, index_items(open_views(self, views, read_options), pairs), target)
        return Prediction(pl.concat(predictor.iter_tables()), predictor.compute_scores())

    def predict_to_file(
        self,
        views: ViewsLike,
        target: str,
        output: StrPath,
        *,
        pairs: PairsLike | None = None,
        force: bool = False,
        **read_options: Unpack[ReadKeywords],
    ) -> pl.DataFrame:
        """Stream the `values` of `predict` to a table, or to .npy or .npz, and return its `scores`."""
        from comodal.spaces.analysis.items import index_items
        from comodal.spaces.analysis.prediction import Predictor

        output = to_output(output, views, pairs, read_options, force=force)
        predictor = Predictor.open(self, index_items(open_views(self, views, read_options), pairs), target)
        predictor.write(output)
        return predictor.compute_scores()
