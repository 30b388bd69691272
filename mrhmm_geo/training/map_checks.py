"""Refusing a map whose labels cannot belong to the imagery.

An update learns from a map, and its result becomes the next update's labels, so a displaced or
miscoded map would degrade every later one. Each check uses Cohen's kappa, which is 0 for chance.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from mrhmm_geo.errors import InputError
from mrhmm_geo.hmm.classifier import Classifier
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.metrics import Evaluation
from mrhmm_geo.training.dataset import TrainingChip

_MIN_KAPPA = 0.3
"""Below this, classes have little relation to the imagery. A sound update reaches about 0.7."""

_MAX_CHIP_COUNT = 12
"""The chips on which offsets are compared. It trades time for reliability."""

_OFFSET_STEP = 4
_MAX_OFFSET_STEPS = 8
"""Offsets are tried in steps of `_OFFSET_STEP` pixels, up to this many in each direction."""

_MIN_OFFSET_GAIN = 1.25
"""The factor on kappa by which an offset of more than one step must win. Smaller gains arise from
the lean of buildings and trees between two viewing angles."""

_MIN_PERMUTATION_GAIN = 2
"""The factor on kappa by which other class codes must win."""


def check_map_matches(
    classifier: Classifier, chips: list[TrainingChip], names: Sequence[str], check_codes: bool
) -> None:
    """Raise InputError if the `classifier` agrees far better with the map displaced or recoded."""
    # The two images of each pair are subsampled alike, and so are compared in whole steps.
    subsample = np.s_[::_OFFSET_STEP, ::_OFFSET_STEP]
    pairs = [
        (chip.labels[subsample], chip.predict_classes(classifier)[subsample].copy())
        for chip in chips[:: len(chips) // _MAX_CHIP_COUNT + 1]
    ]
    steps = range(-_MAX_OFFSET_STEPS, _MAX_OFFSET_STEPS + 1)
    confusions = {(y, x): _count_pairs(pairs, y, x, len(names)) for y in steps for x in steps}
    kappas = {offset: _compute_kappa(confusion) or 0 for offset, confusion in confusions.items()}
    y, x = max(kappas, key=kappas.__getitem__)
    is_distant = max(abs(y), abs(x)) > 1
    if is_distant and kappas[y, x] > max(_MIN_KAPPA, _MIN_OFFSET_GAIN * kappas[0, 0]):
        horizontal = f"{abs(x) * _OFFSET_STEP} px {'left' if x < 0 else 'right'}"
        vertical = f"{abs(y) * _OFFSET_STEP} px {'up' if y < 0 else 'down'}"
        raise InputError(
            "The map and the imagery are not co-registered: the map is displaced by about "
            f"{horizontal} and {vertical}. Correct the georeferencing of one of them."
        )
    columns = linear_sum_assignment(confusions[0, 0], maximize=True)[1]
    permuted_kappa = _compute_kappa(confusions[0, 0][:, columns]) or 0
    if check_codes and permuted_kappa > max(_MIN_KAPPA, _MIN_PERMUTATION_GAIN * kappas[0, 0]):
        swaps = (
            f"{names[n]} as {names[column]}" for n, column in enumerate(columns) if n != column
        )
        raise InputError(
            f"The map's classes look swapped: the initial model maps {', '.join(swaps)}. Pass "
            "`legend` to translate its codes, or `label_kind='map'` if they are right."
        )


def check_agreement(confusion: np.ndarray) -> None:
    """Raise InputError if a model that learnt from a map still hardly agrees with it."""
    kappa = _compute_kappa(confusion)
    if kappa is not None and kappa < _MIN_KAPPA:
        raise InputError(
            f"The model cannot learn the map from this imagery: Cohen's kappa is {kappa:.2f}; "
            f"expected at least {_MIN_KAPPA}. Check that the two are co-registered, and that "
            "`step_count` is not too low."
        )


def _count_pairs(
    pairs: list[tuple[np.ndarray, np.ndarray]], y: int, x: int, class_count: int
) -> np.ndarray:
    """Return the confusion matrix of each label at (row + y, column + x) and each prediction."""
    counts = np.zeros(class_count**2, np.int64)
    for labels, predicted in pairs:
        labels = labels[max(y, 0) : y if y < 0 else None, max(x, 0) : x if x < 0 else None]
        predicted = predicted[max(-y, 0) :, max(-x, 0) :][: len(labels), : labels.shape[1]]
        is_valid = (labels != NO_CLASS) & (predicted != NO_CLASS)
        indices = labels[is_valid].astype(np.intp) * class_count + predicted[is_valid]
        counts += np.bincount(indices, minlength=counts.size)
    return counts.reshape(class_count, class_count)


def _compute_kappa(confusion: np.ndarray) -> float | None:
    """Return Cohen's kappa, or None if fewer than two classes are labelled."""
    if np.count_nonzero(confusion.any(axis=1)) < 2:
        return None
    return float(Evaluation(confusion, [""] * len(confusion)).kappa)
