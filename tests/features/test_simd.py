import numpy as np
import pytest
from numba import njit

from leafkit.features._kernels import simd


def multiply_vectors(a, b, out):
    simd.store_vector(out, (0,), simd.load_vector(a, (0,), 32) * simd.load_vector(b, (0,), 32))


def test_int16_product_is_the_high_half():
    a, b = np.random.default_rng(0).integers(-32767, 32768, (2, 32), np.int16)
    njit(multiply_vectors)(a, b, out := np.zeros(32, np.int16))
    np.testing.assert_array_equal(out, a.astype(int) * b // 2**16)


@pytest.mark.parametrize("has_pairwise_product", [True, False], ids=["x86", "Arm"])
def test_int32_product_is_the_inner_product_of_int16_pairs(has_pairwise_product, monkeypatch):
    monkeypatch.setattr(simd, "_HAS_PAIRWISE_PRODUCT", has_pairwise_product)
    a, b = np.random.default_rng(0).integers(-32767, 32768, (2, 64), np.int16)
    njit(multiply_vectors)(a.view(np.int32), b.view(np.int32), out := np.zeros(32, np.int32))
    np.testing.assert_array_equal(out, (a.astype(int) * b).reshape(32, 2).sum(axis=1))
