"""Classification metrics: a confusion matrix, and the scores that are derived from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from mrhmm_geo.tables import Table, TabularResult, format_percent, to_json_number

if TYPE_CHECKING:
    import pandas as pd


class ObjectScores:
    """The scores of a map by object, as `Evaluation.objects` holds them.

    An object is a 4-connected region of one class. A labelled and a mapped object match if they
    have the same class and an IoU over 0.5.

    Attributes
    ----------
    labelled, mapped, matched : ndarray of int64, shape (class_count,)
        The number of objects in the labels and in the map, and the number of matching pairs.
    precision, recall, f1 : ndarray of float, shape (class_count,)
        The per-class scores, from 0 to 1, or NaN where they are undefined.

    Examples
    --------
    ::

        scores = mg.evaluate("map.tif", "reference.tif", objects=True)
        f1_by_class = dict(zip(scores.names, scores.objects.f1))
    """

    def __init__(self, labelled: np.ndarray, mapped: np.ndarray, matched: np.ndarray) -> None:
        self.labelled = labelled
        self.mapped = mapped
        self.matched = matched
        with np.errstate(invalid="ignore"):
            self.precision = matched / mapped
            self.recall = matched / labelled
            self.f1 = 2 * matched / (labelled + mapped)

    def to_rows(self, names: Sequence[str]) -> list[dict[str, Any]]:
        """Return the counts and the scores of each of the classes `names` as JSON values."""
        return [
            {
                "name": name,
                "labelled": int(self.labelled[index]),
                "mapped": int(self.mapped[index]),
                "matched": int(self.matched[index]),
                "precision": to_json_number(self.precision[index]),
                "recall": to_json_number(self.recall[index]),
                "f1": to_json_number(self.f1[index]),
            }
            for index, name in enumerate(names)
        ]


class Evaluation(TabularResult):
    """The scores of a map against reference labels, as `evaluate` returns them.

    A score is NaN where it is undefined, such as the precision of a class that is never mapped.

    Parameters
    ----------
    confusion : array_like of int, shape (class_count, class_count)
        The confusion matrix.
    names : sequence of str
        The class names.
    note : str, optional
        A caveat to display with the scores.
    weighted_confusion : ndarray, shape (class_count, class_count), optional
        The matrix from which to compute the scores, if the pixels have unequal weights.

    Attributes
    ----------
    confusion : ndarray of int64, shape (class_count, class_count)
        `confusion[i, j]` is the number of pixels labelled as class i and mapped as class j.
    names : tuple of str
        The class names, in the order of every per-class array.
    note : str or None
        A caveat about the scores.
    pixels : int
        The number of pixels that were scored.
    support : ndarray of int64, shape (class_count,)
        The number of labelled pixels of each class.
    accuracy : float
        The overall accuracy, from 0 to 1.
    kappa : float
        Cohen's kappa.
    mean_iou : float
        The mean of `iou` over the classes that occur in the labels or in the map.
    precision, recall, f1, iou : ndarray of float, shape (class_count,)
        The per-class scores, from 0 to 1. `iou` is the intersection over union.
    objects : ObjectScores or None
        The scores by object, if `objects=True` was given.

    Examples
    --------
    ::

        scores = mg.evaluate("map.tif", "reference.gpkg")
        iou_by_class = dict(zip(scores.names, scores.iou))
    """

    def __init__(
        self,
        confusion: ArrayLike,
        names: Sequence[str],
        note: str | None = None,
        weighted_confusion: np.ndarray | None = None,
    ) -> None:
        self.confusion = np.asarray(confusion, np.int64)
        self.names = tuple(names)
        self.note = note
        self.objects: ObjectScores | None = None
        self.support = self.confusion.sum(axis=1)
        self.pixels = int(self.support.sum())

        matrix = self.confusion if weighted_confusion is None else weighted_confusion
        true_positives = np.diag(matrix)
        mapped_totals = matrix.sum(axis=0)
        labelled_totals = matrix.sum(axis=1)
        combined_totals = labelled_totals + mapped_totals
        total = matrix.sum()
        with np.errstate(invalid="ignore", divide="ignore"):
            self.precision = true_positives / mapped_totals
            self.recall = true_positives / labelled_totals
            self.f1 = 2 * true_positives / combined_totals
            self.iou = true_positives / (combined_totals - true_positives)
            accuracy = true_positives.sum() / total
            expected_agreement = (labelled_totals / total) @ (mapped_totals / total)
            self.accuracy = float(accuracy)
            self.kappa = float((accuracy - expected_agreement) / (1 - expected_agreement))
            self.mean_iou = float(np.nansum(self.iou) / np.count_nonzero(combined_totals))

    @property
    def error(self) -> float:
        """The error rate, `1 - accuracy`."""
        return 1 - self.accuracy

    def to_dict(self) -> dict[str, Any]:
        """Return the scores as JSON values, with None for those that are undefined."""
        scores: dict[str, Any] = {
            "pixels": self.pixels,
            "accuracy": to_json_number(self.accuracy),
            "error": to_json_number(self.error),
            "kappa": to_json_number(self.kappa),
            "mean_iou": to_json_number(self.mean_iou),
            "classes": [
                {
                    "name": name,
                    "pixels": int(self.support[index]),
                    "precision": to_json_number(self.precision[index]),
                    "recall": to_json_number(self.recall[index]),
                    "f1": to_json_number(self.f1[index]),
                    "iou": to_json_number(self.iou[index]),
                }
                for index, name in enumerate(self.names)
            ],
            "confusion": self.confusion.tolist(),
        }
        if self.objects:
            scores["objects"] = self.objects.to_rows(self.names)
        return scores | ({"note": self.note} if self.note else {})

    def to_pandas(self) -> pd.DataFrame:
        """Return one row for each class, with the columns of "classes" in `to_dict`.

        Any scores by object follow, in columns with the prefix `object_`.
        """
        import pandas as pd

        frame = pd.DataFrame(self.to_dict()["classes"])
        frame = frame.astype(dict.fromkeys(frame.columns.drop(["name", "pixels"]), float))
        if self.objects:
            frame = frame.join(pd.DataFrame(vars(self.objects)).add_prefix("object_"))
        return frame

    def _build_sections(self) -> list[str | Table]:
        scores = np.column_stack([self.precision, self.recall, self.f1, self.iou])
        score_rows = [
            [name, f"{support:,}", *map(format_percent, class_scores)]
            for name, support, class_scores in zip(self.names, self.support, scores, strict=True)
        ]
        confusion_rows = [
            [name, *(f"{count:,}" for count in counts)]
            for name, counts in zip(self.names, self.confusion, strict=True)
        ]
        return [
            f"Accuracy {format_percent(self.accuracy)}, kappa {self.kappa:.3f}, "
            f"mean IoU {format_percent(self.mean_iou)} on {self.pixels:,} pixels",
            *filter(None, [self.note]),
            (["Class", "Pixels", "Precision", "Recall", "F1", "IoU"], score_rows),
            (["Labelled \\ mapped", *self.names], confusion_rows),
            *self._build_object_sections(),
        ]

    def _build_object_sections(self) -> list[str | Table]:
        if not self.objects:
            return []
        rows = [
            [
                row["name"],
                *(f"{row[key]:,}" for key in ("labelled", "mapped", "matched")),
                *(format_percent(row[key]) for key in ("precision", "recall", "f1")),
            ]
            for row in self.objects.to_rows(self.names)
        ]
        return [
            "Scores by object, where a match has an IoU over 0.5:",
            (["Class", "Labelled", "Mapped", "Matched", "Precision", "Recall", "F1"], rows),
        ]
