"""The probability that each of a scene's labels is wrong, and that each other label is missing.

A scene's true label set T has a probability p(T | x), given its texts and vectors x. At rates that are
estimated from the data, T then loses a label, gains one, has one replaced, or is swapped for another
scene's set. By Bayes' rule, the odds that the observed set S came from T, against its being right, are

    rate · p(the change from T to S) · p(T | x) / p(S | x).

The last ratio is log-linear in each label's calibrated odds, its coupling to the scene's other labels, and
the size of the set. It is fitted to tell each observed set from its neighbours (noise-contrastive
estimation), in turn with the rates, and each scene counts by its probability of being right.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from comodal.compute.arrays import apply_logistic
from comodal.compute.logistic import fit_logistic
from comodal.concepts.audit.calibration import Calibration, Candidates
from comodal.concepts.counting.indexing import compute_offsets, concatenate_ranges

_MAX_COUPLED_LABELS = 1 << 10
_ROUND_COUNT = 7
# A fit that takes errors for right labels hides them, and EM leaves such a fit slowly. So the scenes are
# weighted as if this fraction had errors: in the first rounds, and in the others as far as scenes are few.
_ROBUST_RATE, _ROBUST_ROUND_COUNT, _ROBUST_SCENES = 0.15, 2, 500
# The estimate is smoothed toward the fraction that Northcutt et al. 2021 found in ten test sets.
_PRIOR_RATE, _PRIOR_SCENES = 0.03, 100
# Real mistakes are often near misses, which look like ambiguous scenes, so each kind's rate has a floor.
_MIN_RATE, _MAX_RATE = 0.005, 0.2
# The data hardly tells the rates of the three single errors apart, so each moves this far to the others.
_RATE_POOLING = 0.3
_MIN_MULTI_LABEL_FRACTION = 0.3
_MAX_LOG_RATIO = 25
# The weight of the prior in a probability, which bounds one label's evidence that the whole set is swapped.
_PRIOR_WEIGHT = 0.01


class Posterior(NamedTuple):
    """Probabilities of errors.

    Attributes:
        suspicions: That each scene's labels have any error.
        errors: That each candidate is wrong if the scene has it, or else missing.
        marginals: That each candidate applies, from the texts and vectors alone.
        old, new: Each pair of a present and an absent candidate of one scene, as indices.
        replacements: That a pair's old label is wrong and its new one is missing.
        couplings: How much a pair's old label raises the log-odds of its new one.
    """

    suspicions: np.ndarray
    errors: np.ndarray
    marginals: np.ndarray
    old: np.ndarray
    new: np.ndarray
    replacements: np.ndarray
    couplings: np.ndarray


class _Edits(NamedTuple):
    """The sets one edit away: first each candidate toggled, then each pair's `old` replaced by its `new`.

    Attributes:
        rows: Each edit's scene.
        kinds: The error that it undoes: 0 a dropped label, 1 an added one, 2 a replaced one.
        features: The observed set's features less the edited set's, shape (features, edits).
        likelihoods: The probability that an error of that kind turns the edited set into the observed one.
    """

    old: np.ndarray
    new: np.ndarray
    couplings: np.ndarray
    rows: np.ndarray
    kinds: np.ndarray
    features: np.ndarray
    likelihoods: np.ndarray


class ErrorModel:
    """Fitted to the `observed` candidates of some scenes, and the same scenes with `shuffled` label sets.

    `priors` (labels,) cover all scenes. `training_counts` (folds, labels) count what each fold's models saw.

    Attributes:
        rates: The fractions of scenes with a dropped, an added or a replaced label, or a swapped set.
    """

    def __init__(
        self,
        observed: Candidates,
        shuffled: Candidates,
        priors: np.ndarray,
        training_counts: np.ndarray,
        *,
        is_single_label: bool,
    ) -> None:
        self._calibration = Calibration(observed, priors)
        sizes = observed.sum_by_scene(observed.is_present)
        self._multi_label_fraction = max(np.mean(sizes > 1), _MIN_MULTI_LABEL_FRACTION)
        self._is_single_label = is_single_label
        self._kind_fractions = np.array([0, 0, 1, 0]) if is_single_label else np.full(4, 1 / 4)
        # A label that a fold's models have hardly seen is not wrong just because they do not predict it.
        self._familiarities = training_counts / (training_counts + 1)
        log_odds = self._calibration.compute_log_odds(observed)
        self._couplings = _fit_couplings(observed, log_odds, len(priors), len(training_counts))
        edits = self._list_edits(observed, log_odds)
        # A scene's replacements together count as much as those of one of its labels.
        pair_weights = observed.weights[edits.new] / sizes[observed.rows[edits.old]]
        edit_weights = np.concatenate([observed.weights, pair_weights])
        edit_prior = np.eye(len(edits.features))[0]

        swap_features = self._build_swap_features(observed, log_odds)
        shuffled_features = self._build_swap_features(shuffled, self._calibration.compute_log_odds(shuffled))
        swap_examples = np.hstack([swap_features, -shuffled_features])
        swap_prior = np.zeros(len(swap_features))

        self._edit_coefficients, self._swap_coefficients = edit_prior, swap_prior
        right_probabilities = np.ones(observed.scene_count)
        for round_index in range(_ROUND_COUNT):
            weights = edit_weights * right_probabilities[edits.rows]
            self._edit_coefficients = fit_logistic(
                edits.features, weights, edit_prior, initial=self._edit_coefficients
            )
            weights = np.append(
                right_probabilities, np.full(shuffled.scene_count, right_probabilities.mean())
            )
            self._swap_coefficients = fit_logistic(
                swap_examples, weights, swap_prior, initial=self._swap_coefficients
            )
            scene_ratios = self._compute_ratios(edits, swap_features)[1]
            self.rates = self._estimate_rates(scene_ratios)
            estimate_weight = len(scene_ratios) / (len(scene_ratios) + _ROBUST_SCENES)
            estimate_weight *= round_index >= _ROBUST_ROUND_COUNT
            rates = estimate_weight * self.rates + (1 - estimate_weight) * _ROBUST_RATE * self._kind_fractions
            right_probabilities = 1 / (1 + scene_ratios @ rates / (1 - rates.sum()))

    def _estimate_rates(self, scene_ratios: np.ndarray) -> np.ndarray:
        """Return the rate of each kind of error by EM, from the likelihood ratios (scenes, 4)."""
        rates = prior_rates = _PRIOR_RATE * self._kind_fractions
        for _ in range(30):
            prior_odds = rates / (1 - rates.sum())
            right_probabilities = 1 / (1 + scene_ratios @ prior_odds)
            counts = prior_odds * (right_probabilities @ scene_ratios) + prior_rates * _PRIOR_SCENES
            if not self._is_single_label:
                # One frequent kind must not raise the others, and pooling must not raise their total.
                typical_count = min(np.median(counts[:3]), np.mean(counts[:3]))
                counts[:3] += _RATE_POOLING * (typical_count - counts[:3])
            rates = np.clip(counts / (len(scene_ratios) + _PRIOR_SCENES), _MIN_RATE, _MAX_RATE)
        return rates

    def compute_posterior(self, candidates: Candidates) -> Posterior:
        log_odds = self._calibration.compute_log_odds(candidates)
        edits = self._list_edits(candidates, log_odds)
        edit_ratios, scene_ratios = self._compute_ratios(
            edits, self._build_swap_features(candidates, log_odds)
        )
        prior_odds = self.rates / (1 - self.rates.sum())
        totals = 1 + scene_ratios @ prior_odds
        suspicions = 1 - 1 / totals
        toggle_odds, pair_odds = np.split(edit_ratios * prior_odds[edits.kinds], [len(log_odds)])
        errors, replacements = _marginalize(toggle_odds, pair_odds, edits.old, edits.new)

        # An empty set lost one label at most, so there the edits exclude each other.
        is_empty = candidates.sum_by_scene(candidates.is_present) == 0
        drop_totals = 1 + candidates.sum_by_scene(toggle_odds)
        errors = np.where(is_empty[candidates.rows], toggle_odds / drop_totals[candidates.rows], errors)

        # A swapped set says nothing about the true one.
        swaps = (scene_ratios[:, 3] * prior_odds[3] / totals)[candidates.rows]
        marginals = apply_logistic(log_odds)
        swap_errors = np.where(candidates.is_present, 1 - marginals, marginals)
        errors += swaps * (swap_errors - errors)
        replacements += swaps[edits.old] * (swap_errors[edits.old] * swap_errors[edits.new] - replacements)
        return Posterior(suspicions, errors, marginals, edits.old, edits.new, replacements, edits.couplings)

    def _compute_ratios(self, edits: _Edits, swap_features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the likelihood ratios of each edit, and of each kind of error: (edits,) and (scenes, 4)."""
        log_ratios = np.minimum(-self._edit_coefficients @ edits.features, _MAX_LOG_RATIO)
        edit_ratios = edits.likelihoods * np.exp(log_ratios)
        scene_count = swap_features.shape[1]
        scene_ratios = np.bincount(4 * edits.rows + edits.kinds, edit_ratios, 4 * scene_count).reshape(-1, 4)
        if not self._is_single_label:  # there, a swap is a replacement
            scene_ratios[:, 3] = np.exp(np.minimum(-self._swap_coefficients @ swap_features, _MAX_LOG_RATIO))
        return edit_ratios, scene_ratios

    def _list_edits(self, candidates: Candidates, log_odds: np.ndarray) -> _Edits:
        rows, labels, is_present = candidates.rows, candidates.labels, candidates.is_present
        old, new = _pair_candidates(candidates)
        is_selected = candidates.weights == 1
        residuals = is_present - apply_logistic(log_odds) * is_selected
        coupled_labels = np.minimum(labels, self._couplings.shape[1] - 1)
        shape = candidates.scene_count, self._couplings.shape[1]
        residual_matrix = csr_array((residuals, (rows, coupled_labels)), shape)
        contexts = np.zeros(len(rows))
        for fold in np.unique(candidates.folds):
            mask = candidates.folds == fold
            fold_rows, positions = np.unique(rows[mask], return_inverse=True)
            fold_contexts = residual_matrix[fold_rows] @ self._couplings[fold]
            contexts[mask] = fold_contexts[positions, coupled_labels[mask]]
        couplings = self._couplings[candidates.folds[old], coupled_labels[old], coupled_labels[new]]

        priors = self._calibration.priors[labels]
        hinges = [np.maximum(log_odds - knot, 0) for knot in (-5, -2, 1)]
        label_features = np.array([log_odds, *hinges, np.log(priors) / 3, contexts], np.float32)
        sizes = candidates.sum_by_scene(is_present)[rows]
        others = sizes - is_present
        size_indicators = [others == size for size in range(3)]
        size_features = [np.ones(len(rows)), *size_indicators, np.log1p(others), candidates.lengths]
        toggles = np.vstack([label_features, *size_features], dtype=np.float32)
        # A replacement keeps the set's size, and its old label is no context for its new one.
        replacements = np.zeros((len(toggles), len(old)), np.float32)
        replacements[: len(label_features)] = label_features[:, old] - label_features[:, new]
        replacements[len(label_features) - 1] += couplings
        toggles *= np.where(is_present, 1, -1).astype(np.float32)

        # A further label is overlooked more often than the only one, so its rate is per multi-label scene.
        drop_chances = np.where(sizes > 0, 1 / (sizes + 1) / self._multi_label_fraction, 1)
        # A wrong label is drawn by frequency from those that the true set lacks.
        frequencies = priors / self._calibration.priors.sum()
        remainders = 1 - candidates.sum_by_scene(frequencies * is_present)[rows] + frequencies
        chances = frequencies * self._familiarities[candidates.folds, labels]
        toggle_likelihoods = np.where(is_present, chances / remainders, drop_chances) * is_selected
        pair_remainders = np.maximum(remainders[old] - frequencies[new], frequencies[old])
        pair_likelihoods = chances[old] / pair_remainders / sizes[old] * is_selected[new]
        return _Edits(
            old,
            new,
            couplings,
            np.concatenate([rows, rows[old]]),
            np.concatenate([is_present, np.full(len(old), 2)]),
            np.hstack([toggles, replacements]),
            np.concatenate([toggle_likelihoods, pair_likelihoods]),
        )

    def _build_swap_features(self, candidates: Candidates, log_odds: np.ndarray) -> np.ndarray:
        """Return (features, scenes), from log(p(S | x) / p(S)) for independent labels."""
        priors = self._calibration.priors[candidates.labels]
        probabilities = (1 - _PRIOR_WEIGHT) * apply_logistic(log_odds) + _PRIOR_WEIGHT * priors
        is_absent = ~candidates.is_present & (candidates.weights == 1)
        present_weights = candidates.is_present * self._familiarities[candidates.folds, candidates.labels]
        present = candidates.sum_by_scene(np.log(probabilities / priors) * present_weights)
        absent = candidates.sum_by_scene(np.log((1 - probabilities) / (1 - priors)) * is_absent)
        scales = 1 / (candidates.sum_by_scene(candidates.is_present) + 2)
        return np.array(
            [np.ones(len(scales)), scales, present * scales, absent * scales, present, absent], np.float32
        )


def _pair_candidates(candidates: Candidates) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the present and of the absent candidate in each such pair within a scene."""
    present, absent = np.flatnonzero(candidates.is_present), np.flatnonzero(~candidates.is_present)
    absent_offsets = np.searchsorted(candidates.rows[absent], np.arange(candidates.scene_count + 1))
    rows = candidates.rows[present]
    counts = np.diff(absent_offsets)[rows]
    absent_indices = concatenate_ranges(absent_offsets[rows], compute_offsets(counts))
    return np.repeat(present, counts), absent[absent_indices]


def _fit_couplings(
    candidates: Candidates, log_odds: np.ndarray, label_count: int, fold_count: int
) -> np.ndarray:
    """Return how much each label raises another's log-odds, given the texts: (folds, labels + 1, labels + 1).

    It is one Newton step from no coupling, on the other folds, damped by arcsinh. Only the most frequent
    labels are coupled. The others share the last row and column, which are zero.
    """
    size = min(label_count, _MAX_COUPLED_LABELS) + 1
    mask = (candidates.weights == 1) & (candidates.labels < size - 1)
    probabilities = apply_logistic(log_odds)

    def sum_products(values: np.ndarray) -> np.ndarray:
        products = np.zeros((fold_count, size, size), np.float32)
        for fold in range(fold_count):
            selected = mask & (candidates.folds == fold)
            coordinates = candidates.rows[selected], candidates.labels[selected]
            matrix = csr_array((values[selected], coordinates), (candidates.scene_count, size))
            products[fold] = (matrix.T @ matrix).toarray()
        return products.sum(axis=0) - products

    covariances = sum_products(candidates.is_present - probabilities)
    curvatures = sum_products(probabilities * (1 - probabilities))
    return np.arcsinh(covariances / (curvatures + 1), dtype=np.float64) * (1 - np.eye(size))


def _marginalize(
    toggle_odds: np.ndarray, pair_odds: np.ndarray, old: np.ndarray, new: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the probability that each candidate is an error, and that both of each pair are.

    A scene can have several errors, but two edits of one label exclude each other. So the edits are a
    weighted matching, whose marginals belief propagation approximates.
    """
    to_old, to_new = np.zeros((2, len(pair_odds)))
    totals = 1 + toggle_odds
    for _ in range(4):
        to_old, to_new = (
            pair_odds / np.maximum(totals[new] - to_new, 1),
            pair_odds / np.maximum(totals[old] - to_old, 1),
        )
        totals = (
            1 + toggle_odds + np.bincount(old, to_old, len(totals)) + np.bincount(new, to_new, len(totals))
        )
    errors, toggles = 1 - 1 / totals, toggle_odds / totals
    both = to_old / totals[old] + toggles[old] * toggles[new]
    return errors, np.minimum(both, np.minimum(errors[old], errors[new]))
