"""The scikit-learn estimator that fits a shared space."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeIs

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from comodal.compute.arrays import is_sparse
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.fitting.continuity import PreviousSpace
from comodal.fitting.incremental import reduce_to_sample, restore_training_set
from comodal.fitting.options import AlignXpertOptions, FitOptions
from comodal.fitting.pipeline import ValidationLike, fit_space, to_fit_inputs, to_validation
from comodal.fitting.preparation import build_training_set
from comodal.fitting.training_set import TrainingSet
from comodal.fitting.unpaired_alignment.pipeline import fit_unpaired_space
from comodal.io.inputs import LabelsLike, PairsLike, ViewLike, ViewsLike, is_path, to_view, to_views
from comodal.io.paired_views import PairedViews
from comodal.spaces.space import Space

type AlignerInput = ViewsLike | PairedViews | ViewLike
type AlignerOutput = dict[str, np.ndarray] | np.ndarray | tuple[np.ndarray, np.ndarray]


class Aligner(TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Fit one space to two or more views of the same items.

    Every parameter left as None is selected by retrieval on held-out items, and the space is then refitted
    on all items. The result is `space_`.

    Each method takes a dict of views by name, a `PairedViews`, or two views `X, y` as scikit-learn's CCA
    does, which the space names "x" and "y". A view is a path, frame, array, tensor, sparse matrix or View.
    `read_options` are the fields of `ViewReadOptions`, or dicts of them by view.

    Args:
        method: auto (linear, kernel or both), linear, kernel, contrastive or alignxpert; or with `into`,
            map (its default) or ridge.
        dim: the space's dimension.
        into: the view that stays unchanged, and that the others are mapped into.
        unpaired: pair no row, whatever its position or id. For encoders of one modality.
        scaling: auto, standard (columns), raw, unit (rows), root (power 0.7, then unit rows) or counts
            (log-normalised, with TF-IDF weights); or a dict of these by view.
        shrinkage: relative to each view's mean eigenvalue. 0 is unregularised CCA.
        power: each axis is weighted by its correlation to this power.
        landmarks: the kernel's landmark count in each view. At least the row count gives exact kernel CCA,
            and stores the rows themselves in the space.
        gamma: the kernel is exp(-gamma d^2), with each view scaled to a total variance of 1.
        alignxpert: that method's options, as a dict of the fields of `AlignXpertOptions`.
        discount_mismatches: give pairs that seem mismatched less weight. Either way their estimated
            fraction is in `space_.record["mismatches"]`.
        updatable: store what `partial_fit` and `merge` need, including a sample of rows. Linear only.
        self_training: also learn from rows without partners, if that helps on held-out pairs.
        compare: also record every method's held-out score, in `space_.record["comparison"]`.
        device: cpu, cuda or cuda:N.
        seed: determines which items are held out.
    """

    def __init__(
        self,
        method: str = "auto",
        *,
        dim: int | None = None,
        into: str | None = None,
        unpaired: bool = False,
        scaling: str | Mapping[str, str] = "auto",
        shrinkage: float | None = None,
        power: float | None = None,
        landmarks: int | None = None,
        gamma: float | None = None,
        alignxpert: AlignXpertOptions | Mapping[str, object] | None = None,
        discount_mismatches: bool = True,
        updatable: bool = False,
        self_training: bool = True,
        compare: bool = False,
        device: str = "cpu",
        seed: int = 0,
    ) -> None:
        self.method = method
        self.dim = dim
        self.into = into
        self.unpaired = unpaired
        self.scaling = scaling
        self.shrinkage = shrinkage
        self.power = power
        self.landmarks = landmarks
        self.gamma = gamma
        self.alignxpert = alignxpert
        self.discount_mismatches = discount_mismatches
        self.updatable = updatable
        self.self_training = self_training
        self.compare = compare
        self.device = device
        self.seed = seed

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.required = tags.target_tags.multi_output = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_space")

    @classmethod
    def from_space(cls, space: Space) -> Self:
        """Return an aligner whose `partial_fit` adds to an updatable space."""
        training_set = restore_training_set(space)
        return cls(**space.record["settings"])._set_state(training_set, space, is_resumable=True)

    def _set_state(
        self,
        training_set: TrainingSet,
        space: Space | None,
        *,
        is_resumable: bool,
        previous: PreviousSpace | None = None,
    ) -> Self:
        self._previous = previous
        self._space = space
        self._training_set = training_set if is_resumable else None
        self.n_features_in_ = len(training_set.scalers[training_set.view_names[0]].centre)
        return self

    @property
    def space_(self) -> Space:
        """The fitted space. After `partial_fit`, reading it solves the accumulated moments."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("this Aligner has no space yet; call fit or partial_fit")
        if self._space is None:
            assert self._training_set is not None
            self._space = fit_space(
                self._training_set, self._build_updatable_options(), previous=self._previous
            )
        return self._space

    def _build_updatable_options(self) -> FitOptions:
        return FitOptions.from_dict({**self.get_params(), "updatable": True})

    def fit(
        self,
        views: AlignerInput,
        y: ViewLike | None = None,
        *,
        pairs: PairsLike | None = None,
        groups: LabelsLike | None = None,
        validation: ValidationLike = None,
        **read_options: object,
    ) -> Self:
        """Fit `space_`.

        Args:
            views: views by name, which pair by id if they have ids and else by position; or `X`.
                An all-NaN row is missing.
            y: the second view, if `views` is `X`. Otherwise it is ignored.
            pairs: a table or list of id pairs, with optional weights, for views that share no ids; or a
                list of such tables, as paths or frames.
            groups: items that no split may separate: a table or dict of groups by id, or one group for each
                row of the first view.
            validation: the fraction of items to hold out, or views of other items to select parameters on.
        """
        options = FitOptions.from_dict(self.get_params())
        named_views = _to_named_views(views, y, pairs, read_options)
        inputs = to_fit_inputs(named_views, pairs, groups, id_column=read_options.get("id_column"))
        if options.unpaired:
            self._space = fit_unpaired_space(inputs, options, to_validation(validation, **read_options))
            self._previous = self._training_set = None
            self.n_features_in_ = next(iter(named_views.values())).width
            return self
        training_set = build_training_set(inputs, options)
        space = fit_space(training_set, options, to_validation(validation, **read_options))
        return self._set_state(training_set, space, is_resumable=False)

    def partial_fit(
        self,
        views: AlignerInput,
        y: ViewLike | None = None,
        *,
        pairs: PairsLike | None = None,
        groups: LabelsLike | None = None,
        freeze: str | None = None,
        check_inputs: bool = True,
        **read_options: object,
    ) -> Self:
        """Add a batch to a linear space, skipping items that it already includes.

        The result is rotated onto the `space_` that was last read, and keeps its dimension. `freeze` names
        a view whose vectors stay exactly as they were. `check_inputs` refuses vectors unlike those of that
        space. The other arguments are those of `fit`.
        """
        options = self._build_updatable_options()
        named_views = _to_named_views(views, y, pairs, read_options)
        previous_set, previous = None, None
        if self.__sklearn_is_fitted__():
            self._check_x_width(views, named_views)
            previous_set = self._training_set or restore_training_set(self.space_)
            if self._space is None and self._previous is not None:
                previous = PreviousSpace(self._previous.space, freeze)
            elif self._space is not None or freeze is not None:
                previous = PreviousSpace(self.space_, freeze)
        if previous is not None:
            previous.check_frozen_view(options)
        elif freeze is not None:
            raise ComodalError("freeze keeps a view of an existing space; omit it for the first batch")
        inputs = to_fit_inputs(named_views, pairs, groups, id_column=read_options.get("id_column"))
        training_set = build_training_set(inputs, options, previous_set, check_inputs=check_inputs)
        if training_set is previous_set:
            return self
        if previous is not None and check_inputs:
            previous.check_views(inputs.views)
        return self._set_state(reduce_to_sample(training_set), None, is_resumable=True, previous=previous)

    def transform(
        self,
        views: AlignerInput,
        y: ViewLike | None = None,
        *,
        check_inputs: bool = True,
        **read_options: object,
    ) -> AlignerOutput:
        """Map views into the space: a dict for views by name, an array for `X`, and a tuple for `X, y`."""
        space = self.space_
        transform_view = partial(space.transform, device=self.device)
        if not check_inputs:  # a call without read options is faster on one row
            transform_view = partial(transform_view, check_inputs=False)
        inputs: ViewsLike
        if _has_view_names(views):
            inputs = views.views if isinstance(views, PairedViews) else views
            if read_options:  # otherwise the space converts the data itself, and also accepts one 1-D row
                inputs = to_views(inputs, **read_options)
            return {name: transform_view(name, data) for name, data in inputs.items()}
        x_name, y_name = space.views[:2]
        inputs = {x_name: views} if y is None else {x_name: views, y_name: _to_columns(y)}
        named_views = to_views(inputs, **read_options)
        self._check_x_width(views, named_views)
        vectors = [transform_view(name, view) for name, view in named_views.items()]
        return vectors[0] if y is None else (vectors[0], vectors[1])

    def fit_transform(self, views: AlignerInput, y: ViewLike | None = None, **options: Any) -> AlignerOutput:
        """Call `fit`, then `transform(views)`. For `X, y` that is X's vectors, as a Pipeline needs."""
        self.fit(views, y, **options)
        read_options = {name: options[name] for name in options.keys() - {"pairs", "groups", "validation"}}
        if _has_view_names(views):
            return self.transform(views, **read_options)
        return self.transform(to_view(views, "x", **read_options))

    def score(
        self,
        views: AlignerInput,
        y: ViewLike | None = None,
        *,
        pairs: PairsLike | None = None,
        check_inputs: bool = True,
        **read_options: object,
    ) -> float:
        """Return the mean recall on these views, from 0 to 1: R@1, R@5 and R@10 over every direction."""
        space = self.space_
        named_views = _to_named_views(views, y, pairs, read_options, *space.views[:2])
        self._check_x_width(views, named_views)
        table = space.evaluate(
            named_views, pairs=pairs, allow_training_items=True, check_inputs=check_inputs, device=self.device
        )
        return float(table["mean_recall"][-1]) / 100

    def _check_x_width(self, views: AlignerInput, named_views: Mapping[str, View]) -> None:
        """If `views` is `X`, check its width with scikit-learn's message. The space checks named views."""
        if _has_view_names(views):
            return
        width = next(iter(named_views.values())).width
        if width != self.n_features_in_:
            raise ComodalError(
                f"X has {width} features, but Aligner is expecting {self.n_features_in_} features as input"
            )


def _has_view_names(views: AlignerInput) -> TypeIs[ViewsLike | PairedViews]:
    """Return whether `views` holds views by name, not `X`. SciPy's DOK arrays are dicts too."""
    return isinstance(views, Mapping | PairedViews) and not is_sparse(views)


def _to_named_views(
    views: AlignerInput,
    y: ViewLike | None,
    pairs: PairsLike | None,
    read_options: Mapping[str, object],
    x_name: str = "x",
    y_name: str = "y",
) -> dict[str, View]:
    """Convert any of the estimator's input forms to views by name."""
    if _has_view_names(views):
        return views.views if isinstance(views, PairedViews) else to_views(views, **read_options)
    if y is None:
        raise ComodalError(
            "Aligner requires y to be passed, but the target y is None; give X and y, "
            "or two or more named views, as in {'image': images, 'text': captions}"
        )
    named_views = to_views({x_name: views, y_name: _to_columns(y)}, **read_options)
    requests_ids = pairs is not None or "id_column" in read_options or "ids" in read_options
    if requests_ids or all(isinstance(data, View) or is_path(data) for data in (views, y)):
        return named_views
    # scikit-learn pairs by position: a Pipeline drops the index of X, and leaves that of y.
    return {name: replace(view, ids=None) for name, view in named_views.items()}


def _to_columns(y: ViewLike) -> ViewLike:
    """Return a sequence of scalars as one column (rows, 1), and any other view unchanged."""
    is_array_like = isinstance(y, list | tuple) or hasattr(y, "__array__")
    if not is_array_like or len(getattr(y, "shape", ())) > 1:
        return y
    if isinstance(y, list | tuple) and not all(map(np.isscalar, y[:1])):
        return y
    values = np.asarray(y)
    return values[:, None] if values.ndim == 1 and all(map(np.isscalar, values[:1])) else y
