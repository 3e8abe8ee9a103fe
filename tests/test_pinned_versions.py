from unittest import mock

from leafkit._cache import compute_key
from leafkit._code_version import CodeVersion
from leafkit._parallel import map_parallel
from leafkit.features import differences


def compute_keys(count):
    return set(map_parallel(compute_key, [differences.Mixture] * count, jobs=1))


def test_worker_validates_a_version_once_for_each_map(monkeypatch):
    original_keys = compute_keys(1)
    with mock.patch.object(CodeVersion, "is_current", return_value=True) as spy:
        assert compute_keys(20) == original_keys
    assert spy.call_count == 1
    monkeypatch.setattr(differences, "MIN_VARIANCE", 0.5)
    assert compute_keys(2) == {compute_key(differences.Mixture)} != original_keys
