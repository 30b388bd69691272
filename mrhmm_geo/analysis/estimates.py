"""Estimators of accuracy and area from a stratified random sample, with 95% confidence intervals.

A *stratum* is a part of the map within which points were drawn at random. Every estimate is a total
or the ratio of two totals, so the strata are arbitrary. If they are the map's classes, these are
the estimators of Olofsson et al. (2014). Like those, they omit the finite population correction.
The pixels of a stratum are drawn with equal probability, so where they differ in area the stratum's
mean is a ratio estimate, weighted by area.

The *bounds* are the limits of a 95% confidence interval, and the *interval* is the larger of their
distances from the estimate. There are two methods:

- "wald" is the normal approximation with the variance by Taylor linearization, as in Olofsson et
  al. A stratum in which no point has a class adds no variance, however large it is.
- "mover" is the method of variance estimates recovery (Zou, Huang and Zhang, 2009). It computes
  binomial bounds in each stratum, and adds their distances from the estimate in quadrature, for the
  lower and the upper side separately. A ratio's bounds solve Fieller's equation with them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.metrics import Evaluation
from mrhmm_geo.tables import Table, format_hectares, format_percent, to_json_number

IntervalMethod = Literal["mover", "wald"]

MIN_POINTS_PER_STRATUM = 2
"""The smallest sample from which a variance can be estimated."""

_Z_95 = 1.96
_TAIL_PROBABILITY = 0.025

_UNRELIABLE_INTERVAL_POINTS = 3
"""An area's Wald interval is flagged if this many points of the largest weight exceed it. A higher
value flags more of the intervals that are too narrow, and more of those that are correct."""

_DECIMAL_LIMITS = 1e6, 1e5, 1e3
"""Hectares are shown with one decimal for each of these square metres that exceeds the interval."""


class Estimate(NamedTuple):
    """A point estimate and its bounds, as scalars or as arrays of one shape."""

    value: Any
    lower: Any
    upper: Any

    @classmethod
    def from_interval(cls, value: Any, interval: Any) -> Estimate:
        return cls(value, value - interval, value + interval)

    @property
    def interval(self) -> Any:
        return np.maximum(self.value - self.lower, self.upper - self.value)

    @property
    def bounds(self) -> np.ndarray:
        return np.array([self.lower, self.upper])

    def scale(self, factor: float) -> Estimate:
        return Estimate(*(values * factor for values in self))

    def serialize(self, key: str, index: Any = ()) -> dict[str, float | None]:
        """Return the element at `index` as JSON values, under `key` and its three suffixes."""
        suffixes = "", "_lower", "_upper", "_interval"
        return {
            key + suffix: to_json_number(np.asarray(values)[index])
            for suffix, values in zip(suffixes, (*self, self.interval), strict=True)
        }


class Strata(NamedTuple):
    """The design of a sample: the stratum of each point, and the size of each stratum."""

    stratum_indices: np.ndarray
    """Shape (point,)."""
    sizes: np.ndarray
    """Shape (stratum,)."""
    is_square_metres: bool
    """Whether `sizes` are square metres. Otherwise they are pixel counts."""
    pixel_areas: np.ndarray | float = 1.0
    """The area of each point's pixel, in any unit."""

    @property
    def weights(self) -> np.ndarray:
        """The area that each point represents, in the unit of `sizes`."""
        indices = self.stratum_indices
        areas = np.broadcast_to(self.pixel_areas, indices.shape)
        return self.sizes[indices] * areas / np.bincount(indices, areas)[indices]

    def estimate_total(self, values: np.ndarray) -> Estimate:
        """Estimate the integral over all strata of `values`, which has shape (point, ...)."""
        variance = np.zeros(values.shape[1:])
        weights = self.weights
        for stratum in range(len(self.sizes)):
            selected = self.stratum_indices == stratum
            if (count := np.count_nonzero(selected)) >= MIN_POINTS_PER_STRATUM:
                residuals = values[selected] - np.average(values[selected], 0, weights[selected])
                variance = variance + weights[selected] ** 2 @ residuals**2 * count / (count - 1)
        return Estimate.from_interval(weights @ values, _Z_95 * np.sqrt(variance))

    def compute_linearized_ratio(
        self, numerator: np.ndarray, denominator: np.ndarray
    ) -> tuple[Any, np.ndarray]:
        """Return the ratio of two totals, and per-point residuals whose total has its variance."""
        denominator_total = self.weights @ denominator
        with np.errstate(invalid="ignore", divide="ignore"):
            ratio = (self.weights @ numerator) / denominator_total
            return ratio, (numerator - ratio * denominator) / denominator_total

    def estimate_ratio(self, numerator: np.ndarray, denominator: np.ndarray) -> Estimate:
        """Estimate the ratio of the totals of two arrays with shape (point, ...)."""
        ratio, residuals = self.compute_linearized_ratio(numerator, denominator)
        return Estimate.from_interval(ratio, self.estimate_total(residuals).interval)

    def estimate_area(self, is_member: np.ndarray, is_possible: np.ndarray) -> Estimate:
        """Estimate the area of the points `is_member` (point, class), with MOVER bounds.

        `is_possible` broadcasts to that shape. A stratum in which it is false for every point is
        known to have no member, so it adds no uncertainty.
        """
        fractions, lower_distances, upper_distances = self._estimate_stratum_fractions(
            is_member, is_possible
        )
        area = self.sizes @ fractions
        lower = area - np.sqrt(self.sizes**2 @ lower_distances**2)
        return Estimate(area, lower, area + np.sqrt(self.sizes**2 @ upper_distances**2))

    def estimate_fraction(
        self,
        is_success: np.ndarray,
        is_failure: np.ndarray,
        is_success_possible: np.ndarray,
        is_failure_possible: np.ndarray,
    ) -> Estimate:
        """Estimate S / (S + F) for the areas of two disjoint sets of points, with MOVER bounds.

        The arguments are those of `estimate_area` for each set.
        """
        success = self._estimate_stratum_fractions(is_success, is_success_possible)
        failure = self._estimate_stratum_fractions(is_failure, is_failure_possible)
        with np.errstate(invalid="ignore", divide="ignore"):
            fraction = self.sizes @ success[0] / (self.sizes @ (success[0] + failure[0]))
            lower = np.minimum(self._compute_lower_bound(success, failure), fraction)
            upper = np.maximum(1 - self._compute_lower_bound(failure, success), fraction)
        return Estimate(fraction, lower, upper)

    def _estimate_stratum_fractions(
        self, is_member: np.ndarray, is_possible: np.ndarray
    ) -> np.ndarray:
        """Return each stratum's fraction of members, and the distances to its Jeffreys bounds.

        The result has the shape (3, stratum, class). Unequal weights reduce the sample to Kish's
        effective size.
        """
        from scipy.special import betaincinv

        result = np.zeros((3, len(self.sizes), is_member.shape[1]))
        is_possible = np.broadcast_to(is_possible, is_member.shape)
        all_weights = self.weights
        for stratum in np.unique(self.stratum_indices):
            selected = self.stratum_indices == stratum
            weights = all_weights[selected]
            fraction = np.average(is_member[selected], 0, weights).clip(0, 1)
            count = weights.sum() ** 2 / (weights @ weights)
            parameters = count * fraction + 0.5, count * (1 - fraction) + 0.5
            lower = np.minimum(betaincinv(*parameters, _TAIL_PROBABILITY), fraction)
            upper = np.maximum(betaincinv(*parameters, 1 - _TAIL_PROBABILITY), fraction)
            is_uncertain = is_possible[selected].any(axis=0)
            result[0, stratum] = fraction
            result[1:, stratum] = np.array([fraction - lower, upper - fraction]) * is_uncertain
        return result

    def _compute_lower_bound(self, success: np.ndarray, failure: np.ndarray) -> np.ndarray:
        """Return the lower bound of S / (S + F), from two results of `_estimate_stratum_fractions`.

        Its odds t are the value at which the lower bound of S - t F is zero.
        """
        p, success_distances, _ = success
        q, _, failure_distances = failure
        # The magnitude of the multinomial correlation. It is 1 if the two sets fill the stratum.
        correlations = np.where(np.isclose(p + q, 1), 1, np.sqrt(p * q / ((1 - p) * (1 - q))))
        success_area, failure_area = self.sizes @ p, self.sizes @ q
        squared_sizes = self.sizes**2
        covariance = squared_sizes @ (correlations * success_distances * failure_distances)
        # The odds are the smallest positive root of a t^2 - 2 b t + c.
        a = failure_area**2 - squared_sizes @ failure_distances**2
        b = success_area * failure_area + covariance
        c = success_area**2 - squared_sizes @ success_distances**2
        return np.where(c > 0, c / (c + b + np.sqrt(np.maximum(b**2 - a * c, 0))), 0)


class StratifiedEvaluation(Evaluation):
    """Area-weighted scores and area estimates, as `evaluate` returns them for a stratified sample.

    It has all attributes of `Evaluation`. `confusion` counts points, `precision` is the user's
    accuracy and `recall` is the producer's accuracy. An attribute that ends in `_bounds` holds the
    lower and the upper limit of a 95% confidence interval on its first axis. One that ends in
    `_interval` is the larger distance from the estimate to those limits.

    Parameters
    ----------
    strata : Strata
        The design of the sample.
    labelled, mapped : ndarray of int, shape (point_count,)
        Each point's index in `names`, according to the labels and to the map. A point whose
        `mapped` index is 255 (no class) only measures how much of the area the map does not cover.
    names : sequence of str
        The class names.
    note : str, optional
        A caveat to display with the scores.
    is_change : ndarray of bool, shape (class_count,), optional
        For a change map, whether each class is a change.
    interval_method : {"mover", "wald"}, default="mover"
        The method of the confidence intervals.

    Attributes
    ----------
    shares : ndarray, shape (class_count, class_count)
        The confusion matrix in fractions of the area.
    accuracy_interval : float
        The interval of `accuracy`.
    precision_interval, recall_interval : ndarray, shape (class_count,)
        The intervals of `precision` and `recall`.
    share, share_interval : ndarray, shape (class_count,)
        The estimated true fraction of the area in each class.
    square_metres, square_metres_interval : ndarray, shape (class_count,)
        The estimated true area of each class. NaN if the map is not georeferenced.
    accuracy_bounds : ndarray, shape (2,)
        The bounds of `accuracy`.
    precision_bounds, recall_bounds, share_bounds, square_metres_bounds : ndarray
        The bounds of the per-class estimates, with shape (2, class_count).
    mapped_square_metres : ndarray, shape (class_count,)
        The area of each class in the map. NaN unless the strata lie within the map's classes.
    change : dict or None
        For a change map, the estimated true change: "square_metres", "share", and each with the
        suffixes "_lower", "_upper" and "_interval".

    Examples
    --------
    ::

        estimates = mg.evaluate("map.tif", "labelled_sample.gpkg")
        lower, upper = estimates.square_metres_bounds
    """

    def __init__(
        self,
        strata: Strata,
        labelled: np.ndarray,
        mapped: np.ndarray,
        names: Sequence[str],
        note: str | None = None,
        is_change: np.ndarray | None = None,
        interval_method: IntervalMethod = "mover",
    ) -> None:
        is_on_map = mapped != NO_CLASS
        weights = strata.weights
        # Indicator matrices with shape (point, class).
        is_labelled = is_on_map[:, None] & (labelled[:, None] == np.arange(len(names)))
        is_mapped = is_on_map[:, None] & (mapped[:, None] == np.arange(len(names)))
        is_correct = is_labelled & is_mapped

        self.shares = (is_labelled.T * weights) @ is_mapped / weights[is_on_map].sum()
        super().__init__(is_labelled.T.astype(int) @ is_mapped, names, note, self.shares)
        self.interval_method = interval_method
        self._strata = strata
        _, self._iou_residuals = strata.compute_linearized_ratio(
            is_correct, is_labelled | is_mapped
        )
        scale = 1 if strata.is_square_metres else np.nan
        on_map = is_on_map[:, None]

        # The points give the mapped areas exactly only if each stratum lies within one class. Then
        # it is also known which cells of the confusion matrix a stratum can contribute to.
        stratum_class_pairs = set(zip(strata.stratum_indices, mapped, strict=True))
        is_exact = len(stratum_class_pairs) == len(set(strata.stratum_indices))
        self.mapped_square_metres = weights @ is_mapped * (scale if is_exact else np.nan)
        may_be_mapped = is_mapped | (not is_exact)
        may_be_omitted = (on_map & ~is_mapped) | (not is_exact)
        may_be_on_map = on_map | (not is_exact)

        def estimate_area(is_member: np.ndarray) -> Estimate:
            if interval_method == "wald":
                return strata.estimate_total(is_member)
            return strata.estimate_area(is_member, may_be_on_map)

        def estimate_fraction(
            numerator: np.ndarray,
            denominator: np.ndarray = on_map,
            is_success_possible: np.ndarray = may_be_on_map,
            is_failure_possible: np.ndarray = may_be_on_map,
        ) -> Estimate:
            if interval_method == "wald":
                return strata.estimate_ratio(numerator, denominator)
            return strata.estimate_fraction(
                numerator, denominator & ~numerator, is_success_possible, is_failure_possible
            )

        self._accuracy = estimate_fraction(is_correct.any(axis=1, keepdims=True))
        precision = estimate_fraction(is_correct, is_mapped, may_be_mapped, may_be_mapped)
        recall = estimate_fraction(is_correct, is_labelled, may_be_mapped, may_be_omitted)
        share = estimate_fraction(is_labelled)
        sizes = estimate_area(is_labelled)
        areas = sizes.scale(scale)
        self._class_estimates = {
            "users_accuracy": precision,
            "producers_accuracy": recall,
            "square_metres": areas,
            "share": share,
        }
        self.accuracy_interval = float(self._accuracy.interval[0])
        self.accuracy_bounds = self._accuracy.bounds[:, 0]
        self.precision_interval, self.precision_bounds = precision.interval, precision.bounds
        self.recall_interval, self.recall_bounds = recall.interval, recall.bounds
        self.share = share.value
        self.share_interval, self.share_bounds = share.interval, share.bounds
        self.square_metres = areas.value
        self.square_metres_interval, self.square_metres_bounds = areas.interval, areas.bounds

        is_unreliable = sizes.interval < _UNRELIABLE_INTERVAL_POINTS * weights.max()
        if interval_method == "wald" and is_unreliable.any():
            self.note = (
                f"{note or ''} The intervals of {', '.join(np.array(names)[is_unreliable])} may be "
                "too narrow: they rest on very few points in the largest mapped class."
            ).strip()

        self.change: dict[str, float | None] | None = None
        if is_change is not None:
            has_changed = is_labelled[:, is_change].any(axis=1, keepdims=True)
            self.change = estimate_area(has_changed).scale(scale).serialize("square_metres", 0)
            self.change |= estimate_fraction(has_changed).serialize("share", 0)

    def estimate_iou_difference_interval(
        self, class_index: int, other: StratifiedEvaluation, other_class_index: int
    ) -> float:
        """Return the interval of the difference between a class's IoU here and in `other`.

        `other` must be the evaluation of another map on the same points.
        """
        residuals = self._iou_residuals[:, class_index] - other._iou_residuals[:, other_class_index]
        return float(self._strata.estimate_total(residuals).interval)

    def to_dict(self) -> dict[str, Any]:
        """Return the scores and estimates as JSON values, with None for undefined ones."""
        scores = super().to_dict()
        for index, row in enumerate(scores["classes"]):
            row["mapped_square_metres"] = to_json_number(self.mapped_square_metres[index])
            for key, estimate in self._class_estimates.items():
                row |= estimate.serialize(key, index)
        return (
            scores
            | self._accuracy.serialize("accuracy", 0)
            | {
                "accuracy": scores["accuracy"],
                "stratified": True,
                "interval_method": self.interval_method,
                "shares": self.shares.tolist(),
                "change": self.change,
            }
        )

    def _build_sections(self) -> list[str | Table]:
        scores = self.to_dict()
        classes = scores["classes"]
        accuracy_rows = [
            [
                row["name"],
                f"{row['pixels']:,}",
                format_fraction_estimate(row, "users_accuracy"),
                format_fraction_estimate(row, "producers_accuracy"),
            ]
            for row in classes
        ]
        area_rows = [
            [row["name"], *format_area_estimate(row), format_fraction_estimate(row, "share")]
            for row in classes
        ]
        matrix_rows = [
            [name, *(f"{fraction:.4f}" for fraction in fractions)]
            for name, fractions in zip(self.names, self.shares, strict=True)
        ]
        return [
            f"Overall accuracy {format_fraction_estimate(scores, 'accuracy')}, from "
            f"{self.pixels:,} stratified points weighted by area. Intervals are 95%.",
            *filter(None, [self.note, _format_change(self.change) if self.change else None]),
            (["Class", "Points", "User's accuracy", "Producer's accuracy"], accuracy_rows),
            (["Class", "Mapped hectares", "Estimated hectares", "Estimated share"], area_rows),
            (["Share of area: labelled \\ mapped", *self.names], matrix_rows),
        ]


def format_fraction_estimate(row: dict[str, Any], key: str) -> str:
    """Format `row[key]` and its bounds, from `StratifiedEvaluation.to_dict`, as percentages."""
    return "-" if row[key] is None else _format_estimate(row, key, format_percent)


def _format_estimate(row: dict[str, Any], key: str, format_value: Callable[[float], str]) -> str:
    """Format an estimate as "5 ± 2" if its bounds are symmetric, and otherwise as "5 (4 to 7)"."""
    value = row[key]
    lower, upper = row.get(f"{key}_lower", value), row.get(f"{key}_upper", value)
    if math.isclose(lower + upper, 2 * value):
        return f"{format_value(value)} ± {format_value(row[f'{key}_interval'])}"
    return f"{format_value(value)} ({format_value(lower)} to {format_value(upper)})"


def format_area_estimate(row: dict[str, Any]) -> tuple[str, str]:
    """Format the mapped and the estimated hectares with the precision of the interval."""
    if (interval := row["square_metres_interval"]) is None:
        return "-", "-"
    area = row["square_metres"]
    decimals = sum((interval or area) < limit for limit in _DECIMAL_LIMITS)
    estimate = _format_estimate(row, "square_metres", partial(format_hectares, decimals=decimals))
    return format_hectares(row.get("mapped_square_metres"), decimals), estimate


def _format_change(change: dict[str, Any]) -> str:
    area = "" if change["square_metres"] is None else f"{format_area_estimate(change)[1]} ha, "
    return f"True change: {area}{format_fraction_estimate(change, 'share')} of the area."
