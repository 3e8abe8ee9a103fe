"""A cache key changes with everything that its value depends on, and with little else."""

import importlib
import inspect
import os
import pkgutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import RidgeClassifier

import leafkit
from leafkit import _cache, evaluate, load_catalog, load_leaf
from leafkit._cache import compute_key, is_cacheable
from leafkit._code_version import get_code_version
from leafkit.models import traits
from leafkit.models.classifiers import BalancedRidge
from leafkit.models.encoder import Encoder
from leafkit.models.method import METHODS, Method, get_method
from leafkit.study.cross_validation import CrossValidation, derive_split_seed
from leafkit.study.images import ImageSettings, StoredLeaf, open_images

OPTIONS = {"resolution": 48, "min_images": 4, "prepare": False, "repeats": 3, "jobs": 1}
BIN_COUNT = 4
CONSTANTS_SOURCE = '''
import functools
import numpy as np
from leafkit._jit import jit

SCALE, OFFSETS, WEIGHTS, SETTINGS = 2, [1], np.ones(2), {"power": 1}

@jit()
def scale_value(value):
    return SCALE * value

@functools.cache
def get_scale():
    return SCALE

def add_offset(value, extra=0):
    """First docstring."""
    return (value + OFFSETS[0] + WEIGHTS[0] + extra) ** SETTINGS["power"]
'''
CALLER_SOURCE = """
from leafkit._jit import jit
from leafkit.probe_constants import scale_value
lazy from leafkit.probe_constants import add_offset, get_scale

@jit()
def run_kernel(value):
    return scale_value(value) + 1

def compute_value():
    return {"value": [add_offset(run_kernel(10)), get_scale()]}
"""


class HistogramEncoder(Encoder):
    learns = False
    call_count = 0

    def encode(self, leaf):
        HistogramEncoder.call_count += 1
        return np.histogram(leaf.grey, BIN_COUNT, (0, 256))[0].astype(np.float32)


@pytest.fixture
def probe(tmp_path, monkeypatch):
    """Two temporary modules in the leafkit package, the first of which calls the second."""
    (tmp_path / "probe_constants.py").write_text(CONSTANTS_SOURCE)
    (tmp_path / "probe_caller.py").write_text(CALLER_SOURCE)
    monkeypatch.setattr(leafkit, "__path__", [*leafkit.__path__, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = ["leafkit.probe_caller", "leafkit.probe_constants"]
    yield [importlib.import_module(name) for name in names]
    for name in names:
        del sys.modules[name]


def get_cached_value(caller):
    return list(
        _cache.get_or_compute(compute_key(caller.compute_value), caller.compute_value)["value"]
    )


def replace_in_source(module, old, new):
    path = Path(module.__file__)
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("SCALE = 3", [33, 3]),
        ("OFFSETS[0] = 5", [27, 2]),
        ("WEIGHTS *= 3", [25, 2]),
        ("SETTINGS['power'] = 2", [529, 2]),
        ("add_offset.__defaults__ = (7,)", [30, 2]),
        ("add_offset.__code__ = (lambda value, extra: -value).__code__", [-21, 2]),
    ],
)
def test_live_edit_changes_cached_value(probe, empty_cache, statement, expected):
    caller, constants = probe
    empty_cache()
    assert get_cached_value(caller) == [23, 2]
    exec(statement, vars(constants))
    assert get_cached_value(caller) == expected
    assert len(_cache.list_entries()) == 2


def test_source_edit_takes_effect_on_reload_and_not_before(probe, empty_cache):
    caller, constants = probe
    empty_cache()
    replace_in_source(constants, "= 2, [1]", "= 4, [1]")
    assert get_cached_value(caller) == [23, 2]
    importlib.reload(constants)
    assert get_cached_value(caller) == [43, 4]


def test_docstring_and_comment_edits_keep_key(probe):
    caller, constants = probe
    expected = compute_key(caller.compute_value)
    replace_in_source(constants, '"""First docstring."""', '"""Second."""\n    # A comment.')
    importlib.reload(constants)
    importlib.reload(caller)
    assert compute_key(caller.compute_value) == expected


@pytest.mark.parametrize(("old", "new"), [("= 2, [1]", "= 5, [1]"), ("SCALE * value", "5 * value")])
def test_kernel_disk_cache_detects_edit_in_another_file(probe, tmp_path, old, new):
    def run_process():
        code = (
            "import leafkit, sys; leafkit.__path__.append(sys.argv[1]);"
            "from leafkit.probe_caller import run_kernel as kernel;"
            "print(kernel(10), len(kernel.stats.cache_hits))"
        )
        return subprocess.check_output([sys.executable, "-Bc", code, tmp_path], text=True).split()

    assert probe[0].run_kernel(10) == 21
    assert run_process() == ["21", "1"]
    replace_in_source(probe[1], old, new)
    assert run_process() == ["51", "0"]


@pytest.mark.parametrize("fault", ["truncated", "no_directory", "full_disk"])
def test_kernel_runs_when_disk_cache_fails(probe, tmp_path, monkeypatch, fault):
    def raise_os_error(*args):
        raise OSError("No space left on device")

    caller = probe[0]
    if fault == "truncated":
        caller.run_kernel(10)
        paths = list(Path(caller.run_kernel._cache._disk_cache.cache_path).glob("*.nb[ic]"))
        assert paths
        for path in paths:
            path.write_bytes(path.read_bytes()[:20])
        importlib.reload(caller)
    else:
        method = {
            "no_directory": "_CacheLocator.ensure_cache_path",
            "full_disk": "IndexDataCacheFile.save",
        }
        monkeypatch.setattr(f"numba.core.caching.{method[fault]}", raise_os_error)
    assert caller.run_kernel(10) == 21


def test_builtin_keys_are_cacheable_and_equal_in_another_process(tree):
    evaluate(tree, method="traits", **OPTIONS)  # using the code must not change its key
    names = [name for name in METHODS if name != "deep"]
    keys = [compute_key(CrossValidation, StoredLeaf, get_method(name)) for name in names]
    assert all(map(is_cacheable, keys))
    code = (
        "from leafkit.study.cross_validation import CrossValidation, StoredLeaf, compute_key;"
        "from leafkit.models.method import get_method;"
        f"print(*(compute_key(CrossValidation, StoredLeaf, get_method(n)) for n in {names}))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", code], text=True, env=environment)
    assert output.split() == keys


@pytest.mark.parametrize("library", ["cv2", "PIL", "numpy", "scipy", "numba", "sklearn"])
def test_key_includes_library_version(monkeypatch, library):
    before = compute_key(load_leaf), compute_key("data alone")
    monkeypatch.setattr(f"{library}.__version__", "0.0")
    assert compute_key(load_leaf) != before[0] and compute_key("data alone") == before[1]


def test_key_includes_dtype_and_shape():
    arrays = [np.zeros(4, np.float32), np.zeros(4), np.zeros((2, 2)), np.zeros(4, np.int64)]
    assert len(set(map(compute_key, arrays))) == len(arrays)


def test_uncacheable_values_propagate_and_are_not_stored(empty_cache):
    empty_cache()
    fitted = FrozenEstimator(RidgeClassifier().fit([[0], [1]], [0, 1]))
    for value in (lambda: 0, HistogramEncoder(), object(), fitted):
        key = compute_key("prefix" + compute_key(value))
        assert [_cache.get_or_compute(key, lambda n=n: {"n": n})["n"] for n in (1, 2)] == [1, 2]
    assert not list(_cache.get_cache_directory().iterdir())
    assert is_cacheable(compute_key(RidgeClassifier()))


@pytest.mark.parametrize("target", ["cv2.resize", "numpy.linalg.norm"])
@pytest.mark.parametrize("replacement", [lambda: None, Mock(), partial(abs), HistogramEncoder])
def test_patched_library_function_is_uncacheable(monkeypatch, target, replacement):
    assert is_cacheable(compute_key(CrossValidation, traits.TraitEncoder(), get_method("paper")))
    monkeypatch.setattr(target, replacement)
    assert not is_cacheable(
        compute_key(CrossValidation, traits.TraitEncoder(), get_method("paper"))
    )


def test_patched_library_method_is_uncacheable(monkeypatch):
    monkeypatch.setattr(RidgeClassifier, "fit", lambda self, X, y: self)
    assert not is_cacheable(compute_key(RidgeClassifier()))


def test_user_encoder_sees_edited_global_and_encodes_each_image_once(tree, monkeypatch):
    method, scores = Method("histogram", HistogramEncoder(), BalancedRidge()), []
    for bin_count in (4, 9):
        monkeypatch.setitem(globals(), "BIN_COUNT", bin_count)
        HistogramEncoder.call_count = 0
        result = evaluate(tree, method=method, **OPTIONS)
        assert HistogramEncoder.call_count == len(result.images.catalog)
        scores.append(result.scores[0])
    assert not np.array_equal(*scores)


def test_monkeypatch_neither_reads_nor_writes_features(tree, monkeypatch):
    expected = evaluate(tree, method="traits", **OPTIONS).scores[0]
    entry_count, measure = len(_cache.list_entries()), traits.measure_traits
    with monkeypatch.context() as patch:
        patch.setattr(traits, "measure_traits", lambda grey, mask: measure(grey, mask)[:1])
        assert not np.array_equal(evaluate(tree, method="traits", **OPTIONS).scores[0], expected)
    assert len(_cache.list_entries()) == entry_count
    np.testing.assert_array_equal(evaluate(tree, method="traits", **OPTIONS).scores[0], expected)


def test_code_version_is_reused_while_nothing_changes():
    assert get_code_version(load_leaf) is get_code_version(load_leaf)


@pytest.mark.parametrize(
    ("seed", "repeat", "expected"),
    [(0, 0, 179541451), (0, 9, 15496112), (5, 2, 27860357), (1099511627776, 1, 164447416)],
)
def test_split_seeds_keep_released_values(seed, repeat, expected):
    assert derive_split_seed(seed, repeat) == derive_split_seed(np.int64(seed), repeat) == expected


def test_catalog_flags_survive_without_preparation(tree):
    catalog = load_catalog(tree)[:3].assign(flags=["torn; faint; torn", None, ""])
    images = open_images(catalog, ImageSettings(48, prepare=False), jobs=1)
    assert images.catalog["flags"].tolist() == ["torn; faint", "", ""]


def test_encoder_failure_omits_and_names_image(tree):
    catalog = load_catalog(tree)
    path = catalog["path"].iloc[5]
    pixels = load_leaf(path, resolution=48, prepare=False).grey

    class FailingEncoder(HistogramEncoder):
        def encode(self, leaf):
            if np.array_equal(leaf.grey, pixels):
                raise MemoryError
            return super().encode(leaf)

    result = evaluate(catalog, method=Method("", FailingEncoder(), BalancedRidge()), **OPTIONS)
    assert result.left_out["path"].tolist() == [path]
    assert "out of memory" in result.left_out["reason"][0]
    method = Method("", HistogramEncoder(), BalancedRidge())
    expected = evaluate(catalog[catalog["path"] != path], method=method, **OPTIONS)
    np.testing.assert_array_equal(np.concatenate(result.scores), np.concatenate(expected.scores))


def test_every_study_definition_is_cacheable():
    """One uncacheable global would silently disable the cache of all code that reaches it."""
    for module_info in pkgutil.iter_modules(leafkit.study.__path__, "leafkit.study."):
        module = importlib.import_module(module_info.name)
        for name, value in list(vars(module).items()):
            if inspect.isfunction(value) or inspect.isclass(value):
                assert value.__module__ != module.__name__ or is_cacheable(compute_key(value)), name
