"""Cache entries round-trip every array, and any damage is detected."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from leafkit._entry_format import deserialize_arrays, serialize_arrays
from leafkit.features.duplicates import SIGNATURE

DTYPES = hnp.floating_dtypes() | hnp.integer_dtypes() | hnp.unicode_string_dtypes()
ARRAYS = hnp.arrays(DTYPES | hnp.boolean_dtypes(), hnp.array_shapes(min_dims=0, min_side=0))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.dictionaries(st.text(), ARRAYS | ARRAYS.map(np.transpose), max_size=4), st.randoms())
def test_round_trip_and_damage(arrays, random):
    data = serialize_arrays(arrays)
    restored = deserialize_arrays(bytearray(data))
    assert list(restored) == list(arrays)
    for name, array in restored.items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)
        assert array.flags.writeable and array.flags.aligned
        assert np.isfortran(array) == np.isfortran(arrays[name])
    index = random.randrange(len(data))
    assert deserialize_arrays(data[:index]) is None
    data[index] ^= 1
    assert deserialize_arrays(data) is None


def test_structured_arrays_round_trip():
    data = np.random.default_rng(0).bytes(2 * SIGNATURE.itemsize)
    restored = deserialize_arrays(serialize_arrays({"x": np.frombuffer(data, SIGNATURE)}))["x"]
    assert (restored.dtype, restored.tobytes()) == (SIGNATURE, data)


def test_objects_are_refused():
    with pytest.raises(ValueError, match="Python objects"):
        serialize_arrays({"x": np.array([None])})
