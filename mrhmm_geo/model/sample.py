"""The bounded sample of its training data that a model keeps for fine-tuning."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mrhmm_geo.hmm.classifier import check_array, check_equal
from mrhmm_geo.legend import NO_CLASS


@dataclass(frozen=True, eq=False)
class TrainingSample:
    """Square crops of training imagery, in descending order of priority, without coordinates."""

    pixels: np.ndarray
    """(crop, band, y, x): the values that the classifier saw, and 0 where they are not valid."""
    valid: np.ndarray
    """bool (crop, y, x): False for nodata, masked pixels and padding."""
    labels: np.ndarray
    """uint8 (crop, y, x): class indices. They are all `NO_CLASS` in a crop that a map labelled."""

    def validate(self, band_count: int, class_count: int) -> None:
        """Raise a ValueError unless the arrays suit each other and a model of these counts."""
        crop_count, height, width = self.valid.shape
        check_array("sample validity", self.valid, self.valid.shape, "b")
        check_equal("sample shape", self.pixels.shape, (crop_count, band_count, height, width))
        check_equal("sample pixels are finite", bool(np.isfinite(self.pixels).all()), True)
        check_equal("sample label dtype", self.labels.dtype, np.dtype(np.uint8))
        check_equal("sample label shape", self.labels.shape, self.valid.shape)
        is_known = (self.labels < class_count) | (self.labels == NO_CLASS)
        check_equal("sample labels are classes", bool(is_known.all()), True)
