"""Anomaly detection: what is still wrong with each file after radiometric normalization."""

import operator
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mrhmm_geo.radiometry.grouping import Grouping
from mrhmm_geo.radiometry.kernels import compute_max_forms
from mrhmm_geo.radiometry.likelihood import compute_max_log_densities
from mrhmm_geo.radiometry.model import (
    RadiometricModel,
    compute_outer_products,
    compute_quadratic_forms,
)
from mrhmm_geo.radiometry.sample import CELLS_PER_PATCH, SCORED_PATCH_COUNT, MosaicSample, Transform

UNUSUAL_SEVERITY = 0.5
"""Severity from which a file is reported."""

_VARIANCE_INFLATION, _COLOUR_VARIANCE_INFLATION = 0.03, 0.002
"""Added to the states' variances, since the classifier tolerates more than their densities do."""

_OUTLIER_NATS = 8.0
"""A cell is an outlier if it is this much less likely than the peak of the broadest state."""

_OUTLIER_DISTANCE = 10.0
"""So is a cell whose band means are further from every state, in squared Mahalanobis distance,
than this plus twice the band count. Lower limits also report new land cover."""

_MIN_BAND_ORDER_NATS = 1.5
"""Gain per cell from which another band order is reported. Lower limits raise false alarms where
the training imagery has many colours."""

_MAX_LIKELIHOOD_DEFICIT = 3.0
"""Nats per cell by which reordered bands may fit worse than the training imagery itself."""

_MIN_BAND_SHIFT_NATS, _MAX_BAND_SHIFT_OUTLIERS = 1.0, 0.05
"""Shifted bands, as in colour infrared, are reported if a file has more outliers than this
fraction, and two of its bands gain this much and have fewer when read one position away."""

_SCREENING_CELL_COUNT = 16
"""Cells per patch with which every file is screened for another band order."""

_MIN_CELL_COUNT = 32
"""A file with fewer sampled cells is too small to assess."""

_COMMON_BAND_ORDERS: dict[int, list[tuple[int, ...]]] = {
    3: [(2, 1, 0)],
    4: [(2, 1, 0, 3), (1, 2, 3, 0)],
}
"""BGR and infrared-first order, by band count."""

_CLOUD_CAUSE = "clouds, snow or glare"


class Anomaly(NamedTuple):
    severity: float
    """Fraction of the file's area that the model cannot be expected to classify."""
    cause: str
    has_wrong_bands: bool = False

    @property
    def is_cloud(self) -> bool:
        """Whether the land is probably hidden, rather than unfamiliar."""
        return self.cause == _CLOUD_CAUSE


def detect_anomalies(sample: MosaicSample, grouping: Grouping) -> list[Anomaly]:
    """Return the most serious anomaly of each file. Its severity may be 0."""
    model = sample.model
    cloud_fractions, outlier_fractions = _measure_outliers(sample, grouping)
    reorderings = _screen_band_orders(sample, grouping)
    group_anomalies = [_find_transform_anomaly(model, each) for each in grouping.transforms]
    anomalies = []
    for index, group in enumerate(grouping.group_indices):
        transform, patch_indices = grouping.transforms[group], sample.get_patch_indices(index)
        means = sample.get_band_means(patch_indices)
        cloud, outlier = cloud_fractions[index], outlier_fractions[index]
        cause = _CLOUD_CAUSE if cloud > outlier else "no radiometric correction explains its values"
        candidates = [Anomaly(round(float(cloud + outlier), 2), cause)]
        transform_anomalies = group_anomalies[group]
        if len(means) >= _MIN_CELL_COUNT:
            if index in reorderings and _is_reordered(
                sample, reorderings[index], transform, patch_indices
            ):
                transform_anomalies = _find_transform_anomaly(model, reorderings[index])
            elif outlier > _MAX_BAND_SHIFT_OUTLIERS and not transform.band_order:
                candidates += _find_band_shift(model, means * transform.gains + transform.offsets)
        flat_bands = list(_find_flat_bands(model, means))
        candidates += flat_bands or transform_anomalies
        candidates.reverse()  # in a tie, the more specific cause wins
        anomalies.append(max(candidates, key=lambda each: (each.has_wrong_bands, each.severity)))
    return anomalies


def _iter_groups(
    sample: MosaicSample, grouping: Grouping
) -> Iterator[tuple[Transform, np.ndarray]]:
    """Yield each transform with batches of the indices of its patches."""
    for group, transform in enumerate(grouping.transforms):
        indices = np.flatnonzero(grouping.group_indices[sample.file_indices] == group)
        for start in range(0, len(indices), SCORED_PATCH_COUNT):
            yield transform, indices[start : start + SCORED_PATCH_COUNT]


def _measure_outliers(sample: MosaicSample, grouping: Grouping) -> np.ndarray:
    """Return each file's fraction of cloud and of other outliers, with shape (2, file)."""
    model, counts = sample.model, np.zeros((3, sample.file_count))
    band_count, feature_count = len(model.bands), model.means.shape[1]
    inflated = model.covariances + _VARIANCE_INFLATION * np.eye(feature_count)
    min_density = -0.5 * np.linalg.slogdet(inflated)[1].max() - _OUTLIER_NATS
    distance_forms, _ = _build_distance_forms(model, range(band_count))
    for transform, indices in _iter_groups(sample, grouping):
        matrix = transform.to_matrix(model)
        densities = compute_max_log_densities(
            model, sample.get_patches(indices), matrix, _VARIANCE_INFLATION
        )
        matrix = matrix.astype(np.float32)
        vectors = sample.vectors[indices] @ matrix[:-1, :-1].T + matrix[:-1, -1]
        distances = -compute_max_forms(
            vectors[..., :band_count], sample.is_present[indices, None], -distance_forms[None]
        )
        is_unlikely = (densities < min_density) & (sample.is_usable[indices] > 0)
        is_distant = distances > _OUTLIER_DISTANCE + 2 * band_count
        is_outlier = is_unlikely | (is_distant & (sample.is_unclipped[indices] > 0))
        is_cloud = model.is_cloudy(vectors) | sample.is_white[indices]
        masks = np.array([np.ones_like(is_cloud), is_cloud, is_outlier & ~is_cloud])
        counts += sample.sum_by_file((masks * sample.is_present[indices]).sum(axis=2), indices)
    return counts[1:] / np.maximum(counts[0], _MIN_CELL_COUNT)


def _build_distance_forms(
    model: RadiometricModel, bands: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the quadratic forms (state, band + 1, band + 1) of the squared Mahalanobis distances
    from the states' marginals over `bands`, and the marginals' log determinants (state,)."""
    covariances = model.covariances[:, bands][:, :, bands]
    covariances = covariances + _COLOUR_VARIANCE_INFLATION * np.eye(len(bands))
    log_determinants = np.linalg.slogdet(covariances)[1]
    forms = -2 * compute_quadratic_forms(model.means[:, bands], covariances)
    forms[:, -1, -1] -= log_determinants
    return forms, log_determinants


def _compute_distances(
    model: RadiometricModel, values: np.ndarray, bands: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the squared Mahalanobis distances (state, cell) of `values` (cell, band) from the
    states' marginals over `bands`, and the marginals' log determinants (state, 1)."""
    forms, log_determinants = _build_distance_forms(model, bands)
    rows = forms.reshape(len(forms), -1).astype(values.dtype)
    return rows @ compute_outer_products(values).T, log_determinants[:, None]


def _score_colours(model: RadiometricModel, values: np.ndarray, bands: Sequence[int]) -> float:
    """Return the mean log-density of `values` (cell, band) under their best states' marginals."""
    distances, log_determinants = _compute_distances(model, values, bands)
    scores = np.log(model.weights)[:, None] - 0.5 * (distances + log_determinants)
    return float(scores.max(axis=0).mean())


def _list_common_band_orders(model: RadiometricModel) -> list[tuple[int, ...]]:
    """Return the orders BGR and infrared first, if the training imagery can tell them from its own.

    Other band orders are rare, and some resemble a burn or a flood, so only a group reports them.
    """
    bands, simulated = range(len(model.bands)), model.simulated_means[:CELLS_PER_PATCH]
    orders = _COMMON_BAND_ORDERS.get(min(len(bands), 4), [])
    max_score = _score_colours(model, simulated, bands) - _MIN_BAND_ORDER_NATS
    return [
        order
        for order in orders
        if _score_colours(model, simulated[:, [*order, *bands[4:]]], bands) <= max_score
    ]


def _screen_band_orders(sample: MosaicSample, grouping: Grouping) -> dict[int, Transform]:
    """Return, by file index, a reordering transform that a few cells of that file prefer."""
    orders = _list_common_band_orders(sample.model)
    reorderings: dict[int, Transform] = {}
    for transform, indices in _iter_groups(sample, grouping):
        if transform.band_order or not orders:
            continue
        candidates = [transform._replace(band_order=order) for order in orders]
        scores = sample.score_transforms([transform, *candidates], indices, _SCREENING_CELL_COUNT)
        ratios = sample.sum_by_file(scores[1:] - scores[0], indices)
        for index in np.flatnonzero(ratios.max(axis=0) > _MIN_BAND_ORDER_NATS / 2).tolist():
            reorderings[index] = candidates[ratios[:, index].argmax()]
    return reorderings


def _is_reordered(
    sample: MosaicSample, reordering: Transform, baseline: Transform, indices: np.ndarray
) -> bool:
    """Whether `reordering` makes nearly all cells likelier, and as likely as training cells."""
    comparison, model = sample.compare_transforms(reordering, baseline, indices), sample.model
    # The mean log-density of a Gaussian's own samples, without the constant that all states share.
    state_scores = -0.5 * (np.linalg.slogdet(model.covariances)[1] + model.means.shape[1])
    expected = model.weights @ (state_scores + np.log(model.weights))
    return (
        comparison is not None
        and comparison.log_likelihood_ratio >= _MIN_BAND_ORDER_NATS
        and comparison.log_likelihood >= expected - _MAX_LIKELIHOOD_DEFICIT
        # Grey water is likely in either order, and may be likelier in the wrong one.
        and comparison.log_likelihood - comparison.log_likelihood_ratio < expected
        and not comparison.is_contradicted
    )


def _find_band_shift(model: RadiometricModel, means: np.ndarray) -> list[Anomaly]:
    """Detect colour infrared in place of RGB, or the reverse: two bands fit one position away."""
    if len(model.bands) != 3:
        return []
    for file_bands, model_bands in ([1, 2], [0, 1]), ([0, 1], [1, 2]):
        values = means[:, file_bands]
        gain = _score_colours(model, values, model_bands) - _score_colours(
            model, values, file_bands
        )
        is_distant = _compute_distances(model, values, model_bands)[0].min(0) > _OUTLIER_DISTANCE
        if gain >= _MIN_BAND_SHIFT_NATS and is_distant.mean() <= _MAX_BAND_SHIFT_OUTLIERS:
            actual, expected = (
                " and ".join(str(model.bands[band] + 1) for band in bands)
                for bands in (file_bands, model_bands)
            )
            cause = (
                f"its bands {actual} look like the model's bands {expected}, "
                "as when colour infrared and RGB are mixed"
            )
            return [Anomaly(1.0, cause, has_wrong_bands=True)]
    return []


def _find_transform_anomaly(model: RadiometricModel, transform: Transform) -> list[Anomaly]:
    """Report a transform that reorders bands, or that removes a bright haze."""
    if transform.band_order:
        order = ",".join(str(model.bands[band] + 1) for band in transform.band_order)
        cause = f"its bands look swapped; the order {order} fits best"
        return [Anomaly(1.0, cause, has_wrong_bands=True)]
    # The surface cannot be recovered from under a haze that makes up most of the signal.
    haze_fraction = 1 - 1 / transform.gains.mean()
    is_bright = -transform.offsets.mean() > model.band_means.mean()
    return [Anomaly(round(float(haze_fraction), 2), _CLOUD_CAUSE)] if is_bright else []


def _find_flat_bands(model: RadiometricModel, means: np.ndarray) -> Iterator[Anomaly]:
    """Yield the bands that are constant, or copies of another, in a file whose surface varies."""
    if len(means) < _MIN_CELL_COUNT:
        return
    # Nearly all imagery fails this necessary condition, which takes no pass over the cells.
    first_cell, last_cell = means[0].tolist(), means[-1].tolist()
    if len(set(first_cell)) == len(first_cell) and all(map(operator.ne, first_cell, last_cell)):
        return
    if (ranges := np.ptp(means, axis=0) / model.band_stds).max() <= 1:
        return
    numbers = [band + 1 for band in model.bands]
    for index in np.flatnonzero(ranges == 0):
        yield Anomaly(1.0, f"band {numbers[index]} has only one value")
    for first, second in combinations(range(len(numbers)), 2):
        is_copy = means[0, first] == means[0, second] and np.array_equal(
            means[:, first], means[:, second]
        )
        if is_copy and abs(model.means[:, first] - model.means[:, second]).max() > 0.05:
            cause = f"bands {numbers[first]} and {numbers[second]} are the same"
            yield Anomaly(1.0, cause, has_wrong_bands=True)
