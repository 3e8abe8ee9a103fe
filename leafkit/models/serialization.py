"""The model file: a ZIP of NumPy arrays, one of which holds a JSON header. Nothing is pickled.

The field maps below give the Python name for each stored name. Stored names never change: when an
attribute or parameter is renamed, change only the Python side. Every later release must load each
format version, so a change to what a stored method computes needs a new version and a migration.
"""

import io
import json
import math
import zipfile
from dataclasses import fields, is_dataclass
from numbers import Real
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

import numpy as np

from leafkit._io import check_destination, stage_file
from leafkit.errors import InputError, UnsupportedError
from leafkit.models.calibration import Calibration
from leafkit.models.classifiers import RBF, BalancedRidge
from leafkit.models.fragments import FragmentModel
from leafkit.models.identifier import Identifier
from leafkit.models.metadata import ModelMetadata, Specimen, ValidationScore
from leafkit.models.method import METHODS, Method, Model, get_method
from leafkit.models.novelty import NoveltyModel
from leafkit.models.reliability import Reliability
from leafkit.preprocessing.loading import check_resolution

_LATEST_FORMAT = 2
#: Encoder settings that format 2 adds, with the value that format 1 implies, which is not stored.
_FORMAT_2_SETTINGS: dict[str, dict[str, Any]] = {
    "deep": {"revision": None, "quantize": False},
    "paper": {"levels": 3},
    "outline": {"levels": 3},
}
#: The arrays may unpack to this multiple of the file's size. `save_model` does not compress, so
#: the margin is for a file that another program has recompressed.
_MAX_COMPRESSION_RATIO = 20
_MAX_PYRAMID_LEVELS = 16  # bounds an exponent that is read from the file
_FIXED_FEATURE_COUNTS = {"shape-context": 12_288, "traits": 16_968, "characters": 17}


class _ArrayField(NamedTuple):
    """The key of one array in the fitted state, and the shapes and dtype kinds accepted for it.

    Each axis of `shape` is a length or a name; axes with the same name have the same length.
    """

    attribute: str
    shape: tuple[int | str, ...] = ()
    dtype_kinds: str = "fiu"


def _map_names(unchanged: str, **renamed: str) -> dict[str, str]:
    """Map stored names to Python names. Those in `unchanged`, space-separated, are the same."""
    return {name: name for name in unchanged.split()} | renamed


_METADATA_FIELDS = {
    ModelMetadata: _map_names(
        "method rank min_images resolution prepare keep_together seed synthetic temperature "
        "validation classes_left_out flagged left_out segmenter orders",
        familiar_above="similarity_threshold",
        leafkit="leafkit_version",
    ),
    ValidationScore: _map_names(
        "accuracy accuracy_sd top5 chance classes repeats protocol possibly_seen_species"
    ),
}

# The stored name of an array starts with the attribute of `Model` that it belongs to.
_CLASSIFIER_ARRAYS = {
    "classifier.n_features_in_": _ArrayField("n_features_in_", (), "iu"),
    "classifier.classes_": _ArrayField("classes_", ("classes",), "U"),
}
_SVM_ARRAYS = _CLASSIFIER_ARRAYS | {
    "classifier.dual_coef_": _ArrayField("dual_coef_", ("classes", "images")),
    "classifier.intercept_": _ArrayField("intercept_", ("classes",)),
}
_RIDGE_ARRAYS = _CLASSIFIER_ARRAYS | {
    "classifier.mean_": _ArrayField("mean_", ("features",)),
    "classifier.scale_": _ArrayField("scale_", ("features",)),
    "classifier.lengths_": _ArrayField("lengths_", ("images",)),
    "classifier.coef_": _ArrayField("coef_", ("classes", "features")),
}
_ATOM_ARRAYS = _SVM_ARRAYS | {"encoder.atoms_": _ArrayField("atoms_", ("codebook", 128))}
_WORD_ARRAYS = _SVM_ARRAYS | {
    "encoder.words_": _ArrayField("words_", ("codebook", 128)),
    "encoder.width_": _ArrayField("width_"),
}
_ARRAY_FIELDS = {
    "paper": _ATOM_ARRAYS,
    "outline": _ATOM_ARRAYS,
    "shape-context": _SVM_ARRAYS | {"classifier.scale_": _ArrayField("scale_")},
    "bag-of-words": _WORD_ARRAYS,
    "differences": _WORD_ARRAYS | {"encoder.selected_share_": _ArrayField("selected_share_")},
    "traits": _RIDGE_ARRAYS,
    "deep": _RIDGE_ARRAYS,
    "characters": _RIDGE_ARRAYS
    | {
        "encoder.mean_": _ArrayField("mean_", ("features",)),
        "encoder.scale_": _ArrayField("scale_", ("features",)),
    },
}
_CALIBRATION_ARRAYS = {
    "calibration.truth": _ArrayField("truth", ("held_out",), "i"),
    "calibration.groups": _ArrayField("groups", ("held_out",), "i"),
    "calibration.logits": _ArrayField("logits", ("kinds", "held_out", "classes"), "f"),
    "calibration.similarity": _ArrayField("similarity", ("kinds", "held_out"), "f"),
    "calibration.novelty": _ArrayField("novelty", ("kinds", "held_out"), "f"),
}


_ATOM_SETTINGS = _map_names(
    "n_atoms n_batches n_descriptors levels penalty random_state solver step"
)
_WORD_SETTINGS = _map_names("assignment levels n_words random_state width")
_SETTING_FIELDS = {
    "paper": _ATOM_SETTINGS,
    "outline": _ATOM_SETTINGS,
    "shape-context": _map_names("inner"),
    "bag-of-words": _WORD_SETTINGS,
    "differences": _WORD_SETTINGS | _map_names("n_centres selection threshold"),
    "traits": {},
    "characters": {},
    "deep": _map_names("checkpoint side revision quantize"),
}


def save_model(identifier: Identifier, path: str | Path) -> None:
    """Write a model atomically, in the lowest format version that can hold it.

    Parameters
    ----------
    identifier : Identifier
        The result of `train` or `load_model`.
    path : str or Path
        A new file, or an earlier model to replace.

    Examples
    --------
    >>> import leafkit
    >>> catalog = leafkit.load_catalog("synthetic").groupby("family").head(4).head(8)
    >>> model = leafkit.train(catalog, method="traits", min_images=4, resolution=64, jobs=1)
    >>> leafkit.save_model(model, "reference.leafkit")
    """
    model, specimens, reliability = identifier.model, identifier.specimens, identifier.reliability
    method_name, parameters = identifier.metadata.method, model.encoder.get_params()
    method = Method(method_name, model.encoder, model.classifier, model.compare)
    check_storable(method)
    implied = _FORMAT_2_SETTINGS.get(method_name, {})
    settings = {
        name: parameters[parameter]
        for name, parameter in _SETTING_FIELDS[method_name].items()
        if name not in implied or parameters[parameter] != implied[name]
    }
    # Format 1 implies the default classifier. Format 2 stores its settings.
    classifier = method.export_settings()["classifier"]
    is_format_1 = (
        classifier == get_method(method_name).export_settings()["classifier"]
        and not implied.keys() & settings.keys()
        and identifier.metadata.segmenter is None
        and reliability is None
    )
    header: dict[str, Any] = {
        "format": 1 if is_format_1 else 2,
        "facts": identifier.metadata,
        "encoder": settings,
        "specimens": [[*labels, len(thumbnail)] for *labels, thumbnail in specimens],
    }
    if not is_format_1:
        header |= {"classifier": classifier, "parts": _list_parts(reliability)}
    arrays: dict[str, Any] = {
        "leafkit": np.frombuffer(json.dumps(header, default=_convert_to_json).encode(), np.uint8),
        "thumbnails": np.frombuffer(b"".join(each.thumbnail for each in specimens), np.uint8),
        "references": model.references,
    }
    for name, field in _ARRAY_FIELDS[method_name].items():
        arrays[name] = _get_estimator(model, name).get_fitted_state()[field.attribute]
    if reliability:
        arrays |= _export_reliability(reliability)
    with (
        stage_file(path, kind="model", is_replaceable=_is_model_file) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        np.savez(file, allow_pickle=False, **arrays)


def load_model(path: str | Path) -> Identifier:
    """Load a model that `save_model` wrote. No code in the file is executed.

    Parameters
    ----------
    path : str or Path

    Returns
    -------
    Identifier

    Raises
    ------
    InputError
        If the file is from a newer release, lacks a field, has an array of the wrong shape, or
        would unpack to over 20 times its size. Unexpected arrays are not read.

    Examples
    --------
    >>> import leafkit
    >>> catalog = leafkit.load_catalog("synthetic").groupby("family").head(4).head(8)
    >>> model = leafkit.train(catalog, method="traits", min_images=4, resolution=64, jobs=1)
    >>> leafkit.save_model(model, "reference.leafkit")
    >>> leafkit.load_model("reference.leafkit").metadata == model.metadata
    True
    """
    with Path(path).expanduser().open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                reader = _ArrayReader(archive, _MAX_COMPRESSION_RATIO * file.seek(0, io.SEEK_END))
                header = json.loads(reader.read_array("leafkit", ("header",), "u").tobytes())
                if header["format"] <= _LATEST_FORMAT and header["facts"]["method"] in METHODS:
                    return _read_identifier(header, reader)
        except UnsupportedError:
            raise
        except MemoryError:
            raise InputError(f"{path} does not fit in memory") from None
        except Exception as error:  # corruption can raise almost any error of zipfile or NumPy
            cause = f"missing field {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{path} is damaged, or is not a leafkit model ({cause})") from error
    raise InputError(f"{path} was saved by a newer leafkit; please upgrade")


def check_storable(method: Method) -> None:
    """Raise InputError unless a file can describe `method` by its name and settings.

    Parameters
    ----------
    method : Method
    """
    expected = _get_structure(get_method(method.name)) if method.name in METHODS else None
    if _get_structure(method) != expected:
        raise InputError(
            f"a model of your own method {method.name!r} cannot be saved, because a model file "
            f"holds no code. These can, with any of their settings: {', '.join(METHODS)}"
        )


def check_replaceable(path: str | Path) -> None:
    """Raise InputError unless `save_model` may write to `path`.

    Parameters
    ----------
    path : str or Path
        Must be writable, and be new or hold an earlier model.
    """
    check_destination(path, kind="model", is_replaceable=_is_model_file)


class _ArrayReader:
    """Reads arrays of at most `byte_limit` bytes in total, checking each before allocating it."""

    def __init__(self, archive: zipfile.ZipFile, byte_limit: int) -> None:
        self.archive, self.remaining_bytes = archive, byte_limit
        self.axis_lengths: dict[str, int] = {}

    def read_array(self, name: str, axes: tuple[int | str, ...], dtype_kinds: str) -> np.ndarray:
        """Read the array `name`. The first use of an axis name records its length."""
        if f"{name}.npy" not in self.archive.namelist():
            raise KeyError(name)
        member = self.archive.getinfo(f"{name}.npy")
        self.remaining_bytes -= member.file_size
        if self.remaining_bytes < 0:
            raise ValueError(f"{name} unpacks to over {_MAX_COMPRESSION_RATIO} times the file size")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is compressed with a method other than deflate")
        with self.archive.open(member) as file:
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            if dtype.kind not in dtype_kinds or not dtype.itemsize or len(shape) != len(axes):
                raise ValueError(f"{name} has unexpected dtype {dtype} or shape {shape}")
            expected_shape = tuple(
                self.axis_lengths.setdefault(axis, length) if isinstance(axis, str) else axis
                for axis, length in zip(axes, shape, strict=True)
            )
            if shape != expected_shape:
                raise ValueError(f"{name} has shape {shape}, expected {expected_shape}")
            if math.prod(shape) * dtype.itemsize != member.file_size - file.tell():
                raise ValueError(f"{name} declares shape {shape} in {member.file_size} bytes")
            file.seek(0)
            array = np.lib.format.read_array(file, allow_pickle=False)
        if dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
            raise ValueError(f"{name} has non-finite values")
        return array


def _read_identifier(header: dict[str, Any], reader: _ArrayReader) -> Identifier:
    """Read and validate everything that `header` describes."""
    metadata, rows = _parse_record(ModelMetadata, header["facts"]), header["specimens"]
    check_resolution(metadata.resolution)
    if not metadata.temperature > 0:
        raise ValueError(f"temperature must be positive, got {metadata.temperature}")
    method = _parse_method(metadata.method, header["encoder"], header.get("classifier", {}))
    reader.axis_lengths |= {"images": len(rows), "thumbnails": sum(row[-1] for row in rows)}
    references = reader.read_array("references", ("images", "features"), "f")
    model = Model(method.encoder, method.classifier, method.compare, references)
    for name, field in _ARRAY_FIELDS[metadata.method].items():
        array = reader.read_array(name, field.shape, field.dtype_kinds)
        _get_estimator(model, name).set_fitted_state({field.attribute: array})
    _check_dimensions(model, header, reader.axis_lengths)
    thumbnails = io.BytesIO(reader.read_array("thumbnails", ("thumbnails",), "u").tobytes())
    specimens = [Specimen._make([*labels, thumbnails.read(size)]) for *labels, size in rows]
    reliability = _read_reliability(reader, parts) if (parts := header.get("parts")) else None
    return Identifier(model, metadata, specimens, reliability)


def _list_parts(reliability: Reliability | None) -> list[str]:
    """Return the stored names of the parts that `reliability` has."""
    if reliability is None:
        return []
    optional = {"fragments": reliability.fragments, "other_taxa": reliability.other_taxa}
    return ["calibration", *(name for name, part in optional.items() if part)]


def _export_reliability(reliability: Reliability) -> dict[str, Any]:
    """Return the arrays that `_read_reliability` reads."""
    calibration = reliability.calibration
    arrays = {name: getattr(calibration, x.attribute) for name, x in _CALIBRATION_ARRAYS.items()}
    if fragments := reliability.fragments:
        arrays["fragment_threshold"] = fragments.threshold
        arrays["fragment_temperature"] = fragments.temperature
        arrays |= _export_ridge("fragment_detector", fragments.detector)
        arrays |= _export_ridge("fragment_classifier", fragments.classifier)
    if other_taxa := reliability.other_taxa:
        arrays["other_taxa_weight"] = other_taxa.weight
        arrays |= _export_ridge("other_taxa_classifier", other_taxa.classifier)
    return arrays


def _read_reliability(reader: _ArrayReader, parts: list[str]) -> Reliability:
    """Read the held-out scores, and the optional classifiers that `parts` names."""
    reader.axis_lengths["kinds"] = 1 + ("fragments" in parts)
    arrays = {
        field.attribute: reader.read_array(name, field.shape, field.dtype_kinds)
        for name, field in _CALIBRATION_ARRAYS.items()
    }
    class_count, fragments, other_taxa = reader.axis_lengths["classes"], None, None
    if not np.isin(arrays["truth"], range(class_count)).all():
        raise ValueError("calibration.truth has an invalid class index")
    if "fragments" in parts:
        threshold = float(reader.read_array("fragment_threshold", (), "f"))
        if not (temperature := float(reader.read_array("fragment_temperature", (), "f"))) > 0:
            raise ValueError(f"fragment_temperature must be positive, got {temperature}")
        detector = _read_ridge(reader, "fragment_detector", 2)
        classifier = _read_ridge(reader, "fragment_classifier", class_count)
        fragments = FragmentModel(detector, threshold, classifier, temperature)
    if "other_taxa" in parts:
        weight = float(reader.read_array("other_taxa_weight", (), "f"))
        other_taxa = NoveltyModel(_read_ridge(reader, "other_taxa_classifier", 2), weight)
    return Reliability(Calibration(**arrays), fragments, other_taxa)


def _export_ridge(prefix: str, ridge: BalancedRidge) -> dict[str, np.ndarray]:
    return {f"{prefix}.{name}": getattr(ridge, name) for name in ("mean_", "scale_", "coef_")}


def _read_ridge(reader: _ArrayReader, prefix: str, class_count: int) -> BalancedRidge:
    """Read a ridge classifier that only gives scores, and so needs no class names."""
    shapes: dict[str, tuple[int | str, ...]] = {"mean_": ("features",), "scale_": ("features",)}
    shapes["coef_"] = (class_count, "features")
    state = {name: reader.read_array(f"{prefix}.{name}", x, "f") for name, x in shapes.items()}
    return BalancedRidge().set_fitted_state(state | {"classes_": np.arange(class_count)})


def _parse_method(method_name: str, settings: dict[str, Any], classifier: dict[str, Any]) -> Method:
    """Return the unfitted method with the stored encoder `settings` and `classifier` settings."""
    field_map = _SETTING_FIELDS[method_name]
    if unknown := settings.keys() - field_map.keys():
        raise ValueError(f"unknown encoder setting {min(unknown)}")
    settings = _FORMAT_2_SETTINGS.get(method_name, {}) | settings
    if settings.get("assignment") == "hard":  # release 0.1.0 accepted a width, and ignored it
        settings["width"] = None
    if "solver" in settings:  # both solvers give the same codes, and SPAMS may not be installed
        settings["solver"] = "leafkit"
    parameters = {parameter: settings[name] for name, parameter in field_map.items()}
    return get_method(method_name).replace_settings(**parameters, **classifier)


def _check_dimensions(model: Model, header: dict[str, Any], lengths: dict[str, int]) -> None:
    """Raise ValueError unless the axis `lengths` suit the model's encoder and classifier."""
    # The feature count of `deep` depends on its network, which is not loaded here.
    feature_count = _FIXED_FEATURE_COUNTS.get(header["facts"]["method"], lengths["features"])
    if "codebook" in lengths:
        level_count = min(header["encoder"].get("levels", 3), _MAX_PYRAMID_LEVELS)
        feature_count = lengths["codebook"] * sum(4**level for level in range(level_count))
    input_count = lengths["images" if model.compare else "features"]
    for quantity, actual, expected in (
        ("feature", lengths["features"], feature_count),
        ("classifier input", model.classifier.n_features_in_, input_count),
        ("distinct class", len(set(model.classes)), max(2, lengths["classes"])),
    ):
        if actual != expected:
            raise ValueError(f"the {quantity} count is {actual}, expected {expected}")


def _parse_record(record_type: Any, stored: dict[str, Any]) -> Any:
    """Build a metadata dataclass from its JSON object. Fields with a default may be absent."""
    values, field_by_name = {}, {field.name: field for field in fields(record_type)}
    for key, name in _METADATA_FIELDS[record_type].items():
        field = field_by_name[name]
        value: Any = stored.get(key) if field.default is None else stored[key]
        if not _is_json_instance(value, field.type):
            raise ValueError(f"{key} has invalid value {value!r}")
        values[name] = _parse_record(field.type, value) if is_dataclass(field.type) else value
    return record_type(**values)


def _is_json_instance(value: Any, annotation: Any) -> bool:
    """Return whether the JSON `value` suits `annotation`. Numeric types are interchangeable."""
    if isinstance(annotation, UnionType):
        return any(_is_json_instance(value, member) for member in get_args(annotation))
    expected = dict if is_dataclass(annotation) else get_origin(annotation) or annotation
    accepted: Any = Real if expected in (int, float, bool) else expected
    return isinstance(value, accepted)


def _convert_to_json(value: Any) -> Any:
    """Convert a NumPy scalar or a metadata dataclass, omitting optional fields that are None."""
    if isinstance(value, np.generic):
        return value.item()
    optional = {field.name for field in fields(value) if field.default is None}
    return {
        key: getattr(value, name)
        for key, name in _METADATA_FIELDS[type(value)].items()
        if name not in optional or getattr(value, name) is not None
    }


def _get_estimator(model: Model, stored_name: str) -> Any:
    return model.encoder if stored_name.startswith("encoder.") else model.classifier


def _get_structure(method: Method) -> tuple:
    """Return everything about `method` that its settings do not describe."""
    compare = RBF if type(method.compare) is RBF else method.compare
    kernel = getattr(method.classifier, "kernel", None)
    return type(method.encoder), type(method.classifier), kernel, compare


def _is_model_file(path: Path) -> bool:
    """Return whether `path` is a ZIP file with a model's header. Nothing is unpacked."""
    try:
        with zipfile.ZipFile(path) as archive:
            return "leafkit.npy" in archive.namelist()
    except OSError, zipfile.BadZipFile:
        return False
