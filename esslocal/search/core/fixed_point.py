"""Fixed-point representation of weights as 64-bit integers.

Integer sums are exact and associative, so bounds need no safety margin, ties are exact, and the
compiler may vectorize. The only error is one rounding per weight, by at most 2⁻⁶¹ Σ|w|.
"""

import math
from typing import NamedTuple

import numpy as np

from esslocal.utils.errors import InputError
from esslocal.utils.jit import helper, kernel, methods, summing_kernel
from esslocal.utils.types import Array

MAX_WEIGHT_SUM = 1e290
"""The limit on the sum of the positive weights, which keeps all derived values finite."""
MIN_FIXED_POINT = -(2**62)
"""An integer below any sum of fixed-point weights."""
_INVALID_SCORES_MESSAGE = (
    f"scores must not be NaN or +inf, nor add up to more than {MAX_WEIGHT_SUM}; "
    "use -inf to forbid a cell"
)


@methods
class FixedPointScale(NamedTuple):
    """A quantizer: raises weights to at least `clamp`, and divides by `unit`, a power of two."""

    clamp: float
    unit: float

    def quantize_weight(self, weight: float) -> int:
        """Return the clamped `weight` in multiples of `unit`, rounded to the nearest integer.

        AVX2 cannot convert floats to 64-bit integers, so the high and low 32 bits are computed
        separately. Adding 1.5 · 2⁵² units rounds a float to whole units, and leaves their count in
        the low bits of the mantissa.
        """
        weight = np.float64(weight)
        weight = weight if weight > self.clamp else self.clamp
        high_offset, low_offset = 1.5 * 2.0**84 * self.unit, 1.5 * 2.0**52 * self.unit
        high = weight + high_offset
        low = weight - (high - high_offset) + low_offset
        return int((_to_bits(high) << 32) + (_to_bits(low) - _to_bits(low_offset)))


@helper
def _to_bits(number: float) -> np.int64:
    return np.float64(number).view(np.int64)


@helper
def choose_scale(magnitude: float, clamp: float = -math.inf) -> FixedPointScale:
    """Return the scale that maps Σ|w| = `magnitude` to just under 2⁶¹."""
    return FixedPointScale(clamp, math.ldexp(1.0, max(math.frexp(magnitude)[1] - 61, -1074)))


@helper
def compute_clamp(positive_sum: float) -> float:
    """Return a value just below −Σw⁺, to which lower weights can be raised.

    A box that contains such a weight scores below zero either way, so the optimum is unchanged.
    Clamping keeps mask values such as −inf or −1e30 from taking the precision of the other weights.
    """
    return -1.001 * positive_sum


@kernel
def choose_clamped_scale(weights: Array) -> FixedPointScale:
    """Return the scale for a plain sum of 1-D `weights`. Its clamp is 0 if none is positive."""
    positive_sum, negative_sum = sum_by_sign(weights, -math.inf)
    clamp = compute_clamp(positive_sum)
    if negative_sum < 16 * clamp:
        negative_sum = sum_by_sign(weights, clamp)[1]
    return choose_scale(positive_sum - negative_sum, clamp)


@summing_kernel
def sum_by_sign(weights: Array, clamp: float) -> tuple[float, float]:
    """Return the sums of the positive and of the clamped negative entries of 1-D `weights`.

    Raises `InputError` for NaN, +inf, or a positive sum above `MAX_WEIGHT_SUM`.
    """
    positive_sum = negative_sum = 0.0
    for index in range(len(weights)):
        raw_weight = np.float64(weights[index])
        weight = clamp if raw_weight < clamp else raw_weight
        positive_sum += 0.0 if weight < 0 else weight
        negative_sum += weight if weight < 0 else 0.0
    if not positive_sum <= MAX_WEIGHT_SUM:
        raise InputError(_INVALID_SCORES_MESSAGE)
    return positive_sum, negative_sum
