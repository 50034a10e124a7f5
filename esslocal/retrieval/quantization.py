"""4-bit scalar quantization of a feature grid, and linear scores computed from the codes.

Each image has its own mean and step for each channel. So its codes depend on no other image,
and they resolve its variation even if the whole collection shows one kind of surface.
"""

import numpy as np

from esslocal.utils.jit import fast_kernel
from esslocal.utils.types import Array, Arrays

_STEP_DEVIATIONS = 0.37
"""The step in standard deviations. A smaller step is finer near the mean, and clips more."""
_CODE_MIDPOINT = 7.5
_MAX_INT16_SUM = 2**15 - 2


def quantize_features(features: Array) -> Arrays:
    """Quantize (rows, columns, length) features, whose length is a multiple of 4.

    `codes` is (rows, columns, length / 2) bytes, with the first half of the channels in the low
    four bits. A feature is `origin + step * code`.
    """
    step = np.maximum(features.std((0, 1)) * _STEP_DEVIATIONS, 1e-6)
    origin = features.mean((0, 1)) - _CODE_MIDPOINT * step
    low, high = np.split(np.rint((features - origin) / step).clip(0, 15).astype(np.uint8), 2, 2)
    return {"codes": low | high << 4, "origin": origin, "step": step}


def dequantize_features(quantized: Arrays, index: tuple[slice | Array, ...] = ()) -> Array:
    """Return the float32 features of the patches at the NumPy `index` into the grid."""
    codes = quantized["codes"][index]
    return np.asarray(
        np.concatenate([codes & 15, codes >> 4], -1) * quantized["step"] + quantized["origin"]
    )


def compute_score_map(quantized: Arrays, weights: Array, bias: float) -> Array:
    """Compute `dequantize_features(quantized) @ weights + bias` as (rows, columns).

    The weights are rounded so that each patch's sum fits in 16 bits, which doubles the SIMD lanes.
    The error is about 2% of the scores' standard deviation, far below that of the 4-bit codes.
    """
    words = quantized["codes"].view("<u2")
    return _compute_score_map(words, quantized["origin"], quantized["step"], weights, bias)


@fast_kernel
def _compute_score_map(
    words: Array, origin: Array, step: Array, weights: Array, bias: float
) -> Array:
    rows, columns, word_count = words.shape
    l1_norm = 1e-30
    for k in range(4 * word_count):
        bias += (origin[k] + _CODE_MIDPOINT * step[k]) * weights[k]
        l1_norm += abs(step[k] * weights[k])
    # Rounding adds up to 0.5 to each weight.
    scale = l1_norm / (_MAX_INT16_SUM / _CODE_MIDPOINT - 2 * word_count)
    int_weights, weight_sum = np.empty((4, word_count), np.int16), 0
    for nibble, first in enumerate((0, 2 * word_count, 1, 2 * word_count + 1)):
        for k in range(word_count):
            int_weights[nibble, k] = np.rint(step[first + 2 * k] * weights[first + 2 * k] / scale)
            weight_sum += int_weights[nibble, k]
    offset = int(_CODE_MIDPOINT * weight_sum)
    bias += (offset - _CODE_MIDPOINT * weight_sum) * scale
    scores = np.empty((rows, columns), np.float32)
    for y in range(rows):
        for x in range(columns):
            total = np.int16(-offset)  # Partial sums may overflow; the final sum is in range.
            for k in range(word_count):
                word = words[y, x, k]
                low = (word & 15) * int_weights[0, k] + (word >> 4 & 15) * int_weights[1, k]
                high = (word >> 8 & 15) * int_weights[2, k] + (word >> 12) * int_weights[3, k]
                total = np.int16(total + np.int16(low + high))
            scores[y, x] = total * scale + bias
    return scores
