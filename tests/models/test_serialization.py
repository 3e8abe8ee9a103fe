import io
import json
import tracemalloc
import zipfile
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from leafkit import InputError, load_model, save_model
from leafkit.models.method import METHODS, is_method_installed
from leafkit.models.serialization import _METADATA_FIELDS, _SETTING_FIELDS

STORED = Path(__file__).parents[1] / "stored"
METHOD_NAMES = [
    name
    for name in METHODS
    if is_method_installed(name) and name != "characters"  # not in 0.1.0
]


def read_arrays(path):
    with np.load(path) as stored:
        return dict(stored)


def write_arrays(path, arrays, header=None):
    if header:
        arrays = arrays | {"leafkit": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    np.savez(path, **arrays)
    return path


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_save_model_writes_same_fields_as_stored_format_1_file(tmp_path, method):
    model = load_model(STORED / f"{method}_v1.leafkit")
    save_model(model, path := tmp_path / "copy.leafkit")
    arrays, expected = read_arrays(path), read_arrays(STORED / f"{method}_v1.leafkit")
    headers = [json.loads(each.pop("leafkit").tobytes()) for each in (arrays, expected)]
    assert headers[0] == headers[1]
    np.testing.assert_equal(arrays, expected)
    parameter_names = model.model.encoder.get_params().keys() - {"n_jobs"}
    assert parameter_names == set(_SETTING_FIELDS[method].values())


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_load_model_rejects_each_missing_or_misshapen_array(tmp_path, method):
    arrays, path = read_arrays(STORED / f"{method}_v1.leafkit"), tmp_path / "model.npz"
    for name, array in arrays.items():
        others = {key: value for key, value in arrays.items() if key != name}
        with pytest.raises(InputError, match=f"missing field '{name}'"):
            load_model(write_arrays(path, others))
        variants = [np.delete(array, 0, axis) for axis in range(array.ndim)] + [array[None]]
        if array.dtype.kind == "f":
            variants.append(array * np.nan)
        for variant in variants:
            with pytest.raises(InputError, match="damaged"):
                load_model(write_arrays(path, others | {name: variant}))


@pytest.mark.parametrize(
    ("section", "name"), [("facts", "temperature"), ("facts", "validation"), ("encoder", "step")]
)
def test_load_model_rejects_missing_header_field(tmp_path, section, name):
    arrays = read_arrays(STORED / "paper_v1.leafkit")
    header = json.loads(arrays["leafkit"].tobytes())
    del header[section][name]
    with pytest.raises(InputError, match=f"missing field '{name}'"):
        load_model(write_arrays(tmp_path / "model.npz", arrays, header))


@pytest.mark.parametrize(
    ("name", "value"),
    [("familiar_above", "0.5"), ("left_out", None), ("validation", []), ("keep_together", 3)],
)
def test_load_model_rejects_metadata_of_wrong_type(tmp_path, name, value):
    arrays = read_arrays(STORED / "paper_v1.leafkit")
    header = json.loads(arrays["leafkit"].tobytes())
    header["facts"][name] = value
    with pytest.raises(InputError, match=f"{name} has invalid value"):
        load_model(write_arrays(tmp_path / "model.npz", arrays, header))


def test_metadata_field_map_covers_every_field():
    for record_type, field_map in _METADATA_FIELDS.items():
        assert sorted(field_map.values()) == sorted(field.name for field in fields(record_type))


def test_load_model_does_not_unpack_oversized_arrays(tmp_path):
    arrays, zeros = read_arrays(STORED / "paper_v1.leafkit"), np.zeros((4, 2_000_000), np.float32)
    np.savez_compressed(tmp_path / "extra.npz", **arrays, extra=zeros)
    np.savez_compressed(tmp_path / "large.npz", **arrays | {"references": zeros})
    load_model(STORED / "paper_v1.leafkit")
    tracemalloc.start()
    try:
        assert len(load_model(tmp_path / "extra.npz").specimens) == 4
        with pytest.raises(InputError, match="references unpacks to over 20 times"):
            load_model(tmp_path / "large.npz")
        assert tracemalloc.get_traced_memory()[1] < zeros.nbytes / 10
    finally:
        tracemalloc.stop()


def test_load_model_rejects_shape_larger_than_its_data(tmp_path):
    arrays = read_arrays(STORED / "paper_v1.leafkit")
    del arrays["references"]
    header = {"descr": "<f4", "fortran_order": False, "shape": (4, 10**12)}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    with zipfile.ZipFile(path := write_arrays(tmp_path / "model.npz", arrays), "a") as archive:
        archive.writestr("references.npy", buffer.getvalue())
    with pytest.raises(InputError, match="references declares shape"):
        load_model(path)


@pytest.mark.skipif(not is_method_installed("deep"), reason="needs the extra `deep`")
def test_save_model_stores_revision_in_format_2(tmp_path):
    model = load_model(STORED / "deep_v1.leafkit")
    model.model.encoder.set_params(revision="a" * 40)
    save_model(model, path := tmp_path / "model")
    assert json.loads(read_arrays(path)["leafkit"].tobytes())["format"] == 2
    assert load_model(path).model.encoder.revision == "a" * 40


def test_save_model_keeps_permissions_links_and_other_files(tmp_path):
    model = load_model(STORED / "paper_v1.leafkit")
    (path := tmp_path / "model").write_bytes((STORED / "traits_v1.leafkit").read_bytes())
    path.chmod(0o600)
    (link := tmp_path / "link").symlink_to(path)
    save_model(model, link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert load_model(path).metadata.method == "paper"
    (notes := tmp_path / "notes").write_text("notes")
    with pytest.raises(InputError, match="exists"):
        save_model(model, notes)
    assert notes.read_text() == "notes"
