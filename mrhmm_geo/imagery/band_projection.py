"""The linear projection that reduces many bands to a few principal components."""

import numpy as np

from mrhmm_geo._numba.jit import kernel

_MIN_VARIANCE_RATIO = 1e-8
"""A component with less of the first one's variance is rounding error, and is set to 0."""


def fit_components(sample: np.ndarray, component_count: int) -> np.ndarray:
    """Return the affine map (component, band + 1) to the principal components of `sample`.

    `sample` is (band, pixel). The bands are standardized first, so their units do not matter.
    """
    values = sample.astype(np.float64)
    values = values.clip(*np.percentile(values, [0.1, 99.9], axis=1, keepdims=True))
    means = values.mean(axis=1)
    gains = 1 / np.where(np.ptp(values, axis=1) > 0, values.std(axis=1), np.inf)
    standardized = (values - means[:, None]) * gains[:, None]
    variances, axes = np.linalg.eigh(standardized @ standardized.T / values.shape[1])
    axes = axes * (variances > _MIN_VARIANCE_RATIO * variances[-1])
    axes = axes.T[::-1][:component_count]
    # An eigenvector's sign is arbitrary. This one makes the first component a brightness.
    weights = axes * np.where(axes.sum(axis=1, keepdims=True) < 0, -1, 1) * gains
    return np.column_stack([weights, -weights @ means]).astype(np.float32)


@kernel
def project_pixels(pixels: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` (component, y, x) from `pixels` (band, y, x) and `matrix` (component, band + 1).

    Unlike BLAS, this sums in one order for any shape, so the result does not depend on the tiling.
    """
    band_count, height, width = pixels.shape
    sums = np.empty(width, np.float32)
    for y in range(height):
        for component in range(len(matrix)):
            sums[:] = matrix[component, band_count]
            for band in range(band_count):
                weight = matrix[component, band]
                if weight != 0:
                    row = pixels[band, y]
                    for x in range(width):
                        sums[x] += weight * np.float32(row[x])
            for x in range(width):
                out[component, y, x] = sums[x]
