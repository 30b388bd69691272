"""The stochastic optimizer of the block levels and of the pixel level."""

from collections.abc import Sequence

import numpy as np

_WARM_UP_FRACTION = 0.05
"""The fraction of the steps in which the learning rate rises linearly. Then it falls to zero."""


class Adam:
    """AdamW with beta1 = 0.9 and beta2 = 0.99, gradient clipping, and a triangular rate schedule.

    `parameters` holds float32 copies of `initial`, which `apply_gradients` updates in place. Each
    array has a factor on the learning rate in `rate_multipliers`.
    """

    def __init__(
        self,
        initial: Sequence[np.ndarray],
        rate_multipliers: Sequence[float],
        step_count: int,
        learning_rate: float,
        weight_decay: float,
    ) -> None:
        sizes = [array.size for array in initial]
        self._flat = np.concatenate([array.ravel() for array in initial]).astype(np.float32)
        views = np.split(self._flat, np.cumsum(sizes)[:-1])
        self.parameters = [
            view.reshape(array.shape) for view, array in zip(views, initial, strict=True)
        ]
        self._rate_multipliers = np.repeat(np.array(rate_multipliers, np.float32), sizes)
        self._first_moment, self._second_moment = np.zeros((2, self._flat.size), np.float32)
        self._step = 0
        self._step_count = step_count
        self._learning_rate = learning_rate
        self._weight_decay = weight_decay

    @property
    def is_finished(self) -> bool:
        """Whether all steps of the schedule have been taken."""
        return self._step >= self._step_count

    def shorten_schedule(self, remaining_step_count: int) -> None:
        """Let the learning rate fall from its present value to zero in at most this many steps."""
        rate = self._get_rate()
        self._step_count = min(self._step_count, self._step + remaining_step_count)
        self._learning_rate *= rate / self._get_rate()

    def _get_rate(self) -> float:
        progress = (self._step + 0.5) / self._step_count
        schedule = min(progress / _WARM_UP_FRACTION, (1 - progress) / (1 - _WARM_UP_FRACTION))
        return self._learning_rate * schedule

    def apply_gradients(self, gradients: Sequence[np.ndarray]) -> None:
        """Take one step. `gradients` has one array for each of `parameters`, of the same shape."""
        gradient = np.concatenate([array.ravel() for array in gradients]) * self._rate_multipliers
        gradient /= max(np.linalg.norm(gradient), 1)
        rate = self._get_rate()
        self._step += 1
        self._first_moment += 0.1 * (gradient - self._first_moment)
        self._second_moment += 0.01 * (gradient**2 + 1e-16 - self._second_moment)
        # The denominator includes the bias corrections of both moments.
        denominator = np.sqrt(self._second_moment / (1 - 0.99**self._step)) * (1 - 0.9**self._step)
        self._flat *= 1 - rate * self._weight_decay
        self._flat -= rate * self._rate_multipliers * self._first_moment / denominator
