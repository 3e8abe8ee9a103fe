"""The bytes of a cache entry: a checksum, a JSON header, and each array's buffer.

A study reads a million small entries. This layout reads several times as fast as `.npz`, whose
zip directory and array headers are parsed in Python.
"""

import json
import math
import zlib
from typing import Literal

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

type Arrays = dict[str, np.ndarray]

_CHECKSUM_SIZE = 4
_ALIGNMENT = 16  # bytes


def serialize_arrays(arrays: Arrays) -> bytearray:
    """Return the bytes of `arrays`, which must not hold Python objects."""
    header, buffers = [], []
    for name, value in arrays.items():
        array = np.asarray(value)
        if array.dtype.hasobject:
            raise ValueError(f"array {name!r} holds Python objects, which the cache cannot store")
        order: Literal["C", "F"] = "F" if np.isfortran(array) else "C"
        header.append((name, dtype_to_descr(array.dtype), array.shape, order))
        buffers.append(array.tobytes(order))
    data = bytearray(_CHECKSUM_SIZE) + json.dumps(header).encode() + b"\n"
    for buffer in buffers:
        data += bytes(-len(data) % _ALIGNMENT)
        data += buffer
    data[:_CHECKSUM_SIZE] = _compute_checksum(data)
    return data


def deserialize_arrays(data: bytearray) -> Arrays | None:
    """Return writable views of the arrays in `data`, or None if its checksum is wrong."""
    if len(data) <= _CHECKSUM_SIZE or data[:_CHECKSUM_SIZE] != _compute_checksum(data):
        return None
    arrays, offset = {}, data.find(b"\n", _CHECKSUM_SIZE) + 1
    for name, description, shape, order in json.loads(data[_CHECKSUM_SIZE:offset]):
        dtype = descr_to_dtype(description)
        offset += -offset % _ALIGNMENT
        arrays[name] = np.ndarray(shape, dtype, data, offset, order=order)
        offset += math.prod(shape) * dtype.itemsize
    return arrays


def _compute_checksum(data: bytearray) -> bytes:
    return zlib.crc32(memoryview(data)[_CHECKSUM_SIZE:]).to_bytes(_CHECKSUM_SIZE)
