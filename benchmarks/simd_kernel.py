"""What `simd` gains: the kernel that measures blocks, beside the same arithmetic in plain numba."""

import timeit

import numba
import numpy as np
from scipy.fft import dct

from mrhmm_geo.features.kernels.extraction import compute_block_features
from mrhmm_geo.tables import format_text_table

_, OUTER, _, INNER = dct(np.eye(4, dtype=np.float32), norm="ortho", axis=0)[:, 0]
HALF = np.float32(0.5)
compiled = numba.njit(error_model="numpy", fastmath=True, forceinline=True)


@compiled
def compute_dct(a, b, c, d):
    outer_sum, inner_sum, outer_difference, inner_difference = a + d, b + c, a - d, b - c
    odd = (
        outer_difference * OUTER + inner_difference * INNER,
        outer_difference * INNER - inner_difference * OUTER,
    )
    return (outer_sum + inner_sum) * HALF, odd[0], (outer_sum - inner_sum) * HALF, odd[1]


@compiled
def load_four(line, x):
    return line[4 * x], line[4 * x + 1], line[4 * x + 2], line[4 * x + 3]


@compiled
def measure_blocks_plainly(image, features):
    """Every inner loop runs along a row without branches, so that LLVM is free to vectorise it."""
    bands, columns = len(image), features.shape[2]
    grey, band_weight = np.empty((4, 4 * columns), np.float32), np.float32(1 / bands)
    for row in range(len(features)):
        out = features[row]
        grey[:], out[:bands] = 0, 0
        for band in range(bands):
            for y in range(4):
                line, total, mean = image[band, 4 * row + y], grey[y], out[band]
                for x in range(4 * columns):
                    total[x] += np.float32(line[x]) * band_weight
                for x in range(columns):
                    mean[x] += np.float32(sum(load_four(line, x))) * np.float32(1 / 16)
        for x in range(columns):
            a, b, c, d = (
                load_four(grey[0], x),
                load_four(grey[1], x),
                load_four(grey[2], x),
                load_four(grey[3], x),
            )
            out[bands + 5, x], out[bands + 6, x] = min(*a, *b, *c, *d), max(*a, *b, *c, *d)
            a, b, c, d = compute_dct(*a), compute_dct(*b), compute_dct(*c), compute_dct(*d)
            _, d10, d20, d30 = compute_dct(a[0], b[0], c[0], d[0])
            d01, d11, d21, d31 = compute_dct(a[1], b[1], c[1], d[1])
            d02, d12, d22, d32 = compute_dct(a[2], b[2], c[2], d[2])
            d03, d13, d23, d33 = compute_dct(a[3], b[3], c[3], d[3])
            out[bands, x], out[bands + 1, x] = d01**2, d10**2
            out[bands + 2, x] = (d11**2 + d22**2 + d23**2 + d32**2 + d33**2) * np.float32(0.2)
            out[bands + 3, x] = (d02**2 + d03**2 + d12**2 + d13**2) * np.float32(0.25)
            out[bands + 4, x] = (d20**2 + d30**2 + d21**2 + d31**2) * np.float32(0.25)
    return features.transpose(0, 2, 1)


def main():
    image = np.random.default_rng(0).integers(256, size=(3, 192, 2048), dtype=np.uint8)
    filled, buffer = np.ones((48, 512), bool), np.empty((48, 10, 512), np.float32)
    variants = {
        "simd": lambda: compute_block_features(image, filled, np.full(3, 1 / 3, np.float32)),
        "plain numba": lambda: measure_blocks_plainly(image, buffer),
    }
    np.testing.assert_allclose(*(variant() for variant in variants.values()), rtol=1e-3, atol=0.01)
    seconds = {
        name: min(timeit.repeat(variant, number=100)) / 100 for name, variant in variants.items()
    }
    rows = [[name, f"{1e9 * usage / image[0].size:.2f}"] for name, usage in seconds.items()]
    print(format_text_table(["", "ns a pixel"], rows))


if __name__ == "__main__":
    main()
