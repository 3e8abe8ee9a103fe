"""The row-wise steps between the matrix products of a transformer. Arrays are C-contiguous."""

from functools import partial

import numpy as np

from leafkit._jit import jit

#: Coefficients of 2**x on [0, 1]. The relative error, 1e-4, is far below bfloat16's resolution.
_C0, _C1, _C2, _C3 = np.array([0.99992522, 0.69583354, 0.22606716, 0.078024523], np.float32)
_MAX_EXPONENT = np.float32(60)  # keeps later products clear of overflow and subnormal numbers
#: GELU(x) is x / (1 + 2**(a x + b x**3)) to within 5e-4 (Hendrycks and Gimpel 2016).
_GELU_A, _GELU_B = np.array([-2.3022082, -0.10294324], np.float32)
_MANTISSA_BITS, _BFLOAT16_SHIFT = 23, 16
_MAX_CODE = np.float32(255)
_MIN_STEP = np.float32(1e-20)  # for a constant row

_kernel = partial(jit, nogil=True, error_model="numpy", fastmath=True)


@_kernel(cache=False, forceinline=True)
def _compute_exp2(exponent: np.float32) -> np.float32:
    exponent = min(max(exponent, -_MAX_EXPONENT), _MAX_EXPONENT)
    whole = np.floor(exponent)
    x = exponent - whole
    bits = np.float32(_C0 + x * (_C1 + x * (_C2 + x * _C3))).view(np.int32)
    return np.int32(bits + (np.int32(whole) << _MANTISSA_BITS)).view(np.float32)


@_kernel(cache=False, forceinline=True)
def _toggle_order(bits: np.int32) -> np.int32:
    """Map the bits of a float32 to an integer of the same order, or back.

    LLVM vectorises the maximum of integers, but not that of floats.
    """
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@_kernel()
def apply_softmax(scores: np.ndarray) -> None:
    """Replace each score by `2 ** score` divided by the sum of these in its row, in place.

    Parameters
    ----------
    scores : int16 ndarray of shape (n_rows, n_columns)
        The bits of bfloat16 values.
    """
    powers = np.empty(scores.shape[1], np.float32)
    for row in range(len(scores)):
        bits, total = scores[row], np.float32(0)
        high = _toggle_order(np.int32(bits[0] << _BFLOAT16_SHIFT))
        for column in range(len(bits)):
            high = max(high, _toggle_order(np.int32(bits[column] << _BFLOAT16_SHIFT)))
        maximum = np.int32(_toggle_order(high)).view(np.float32)
        for column in range(len(bits)):
            score = np.int32(bits[column] << _BFLOAT16_SHIFT).view(np.float32)
            powers[column] = _compute_exp2(score - maximum)
            total += powers[column]
        for column in range(len(bits)):
            weight = np.float32(powers[column] / total).view(np.int32)
            bits[column] = (weight + (1 << _BFLOAT16_SHIFT - 1)) >> _BFLOAT16_SHIFT


@_kernel()
def quantize_rows(values: np.ndarray, codes: np.ndarray, ranges: np.ndarray) -> None:
    """Round each row to 256 levels between its minimum and maximum.

    Parameters
    ----------
    values : float32 ndarray of shape (n_rows, n_columns)
    codes : uint8 ndarray of shape (n_rows, n_columns)
    ranges : float32 ndarray of shape (n_rows, 2)
        With `codes`, receives the result: a value is near `minimum + step * code`, where the row of
        `ranges` is `(minimum, step)`.
    """
    for row in range(len(values)):
        source, target = values[row], codes[row]
        low = high = _toggle_order(np.float32(source[0]).view(np.int32))
        for column in range(len(source)):
            key = _toggle_order(np.float32(source[column]).view(np.int32))
            low, high = min(low, key), max(high, key)
        minimum = np.int32(_toggle_order(low)).view(np.float32)
        maximum = np.int32(_toggle_order(high)).view(np.float32)
        step = max((maximum - minimum) / _MAX_CODE, _MIN_STEP)
        for column in range(len(source)):
            target[column] = np.int32((source[column] - minimum) / step + np.float32(0.5))
        ranges[row, 0], ranges[row, 1] = minimum, step


@_kernel()
def dequantize_rows(
    products: np.ndarray, ranges: np.ndarray, sums: np.ndarray, bias: np.ndarray, has_gelu: bool
) -> None:
    """Convert `codes @ weights.T` to `values @ weights.T + bias`, in place.

    Parameters
    ----------
    products : float32 ndarray of shape (n_rows, n_outputs)
    ranges : float32 ndarray of shape (n_rows, 2)
        From `quantize_rows`.
    sums, bias : float32 ndarray of shape (n_outputs,)
        The sum of the weights of each output, and its bias.
    has_gelu : bool
        Whether to apply GELU to the result.
    """
    for row in range(len(products)):
        outputs, minimum, step = products[row], ranges[row, 0], ranges[row, 1]
        for column in range(len(outputs)):
            outputs[column] = outputs[column] * step + minimum * sums[column] + bias[column]
        if has_gelu:
            for column in range(len(outputs)):
                x = outputs[column]
                power = _compute_exp2(x * (_GELU_A + _GELU_B * x * x))
                outputs[column] = x / (np.float32(1) + power)
