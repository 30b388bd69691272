"""The configuration of feature extraction, on which a feature store and a model must agree."""

from dataclasses import dataclass

from mrhmm_geo.errors import InputError
from mrhmm_geo.window import ALIGNMENT, MAX_LEVELS

TEXTURES = ("dct_across", "dct_down", "dct_diagonal", "dct_fine_across", "dct_fine_down")
"""Names of the texture features: mean squares of groups of the luminance's DCT coefficients."""

EXTREMES = ("darkest", "brightest")
"""Names of the features that hold a block's minimum and maximum luminance."""

MAX_TAPS = 12
"""Maximum length of the wavelet filter. A longer filter needs a wider halo around each tile."""


@dataclass(frozen=True)
class FeatureConfig:
    """The options that determine the features of a block."""

    wavelet: str = "haar"
    """A PyWavelets name. Each level of the pyramid is this wavelet's LL band of the finer one."""

    def __post_init__(self) -> None:
        if len(self.taps) > MAX_TAPS:
            raise InputError(
                f"Wavelet {self.wavelet!r} has {len(self.taps)} taps; the limit is {MAX_TAPS}."
            )

    @property
    def taps(self) -> tuple[float, ...]:
        """The low-pass filter in correlation order, scaled so that its coefficients sum to 1."""
        if self.wavelet == "haar":  # the default does not need to import PyWavelets
            return 0.5, 0.5
        import pywt

        if self.wavelet not in pywt.wavelist(kind="discrete"):
            raise InputError(
                f"{self.wavelet!r} is not a discrete wavelet. Pass a PyWavelets name, such as db2."
            )
        return tuple(tap / 2**0.5 for tap in reversed(pywt.Wavelet(self.wavelet).dec_lo))

    @property
    def halo(self) -> int:
        """Pixels around a block that its features depend on, rounded up to `ALIGNMENT`."""
        overhang = len(self.taps) // 2 - 1
        # Each downsampling reads `overhang` more pixels of its level, and nodata filling one block.
        radius = (overhang + 4) << (MAX_LEVELS - 1) if overhang else 0
        return -(-radius // ALIGNMENT) * ALIGNMENT

    def list_feature_names(self, band_count: int) -> list[str]:
        """Return the names of a block's features, in the order of the feature axis."""
        return [*(f"mean_{band + 1}" for band in range(band_count)), *TEXTURES, *EXTREMES]
