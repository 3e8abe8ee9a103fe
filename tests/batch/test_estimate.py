from pathlib import Path

import pytest

from leafkit import InputError, cli
from leafkit.batch import estimate
from leafkit.batch.estimate import MachineSpeed, count_concurrent_notebooks, estimate_run
from leafkit.batch.runner import find_notebooks
from leafkit.batch.workload import count_work, resolve_sizes


def make_sizes(*only, **given):
    given = {"data": "synthetic", "profile": "quick"} | given
    return resolve_sizes(dict.fromkeys(find_notebooks(only), given))


def test_dry_run_prints_the_estimate_and_writes_nothing(
    tree, tmp_path, monkeypatch, empty_cache, capsys
):
    cache_directory = empty_cache()
    monkeypatch.chdir(tmp_path)
    assert cli.main(["figures", "--data", str(tree), "--dry-run", "--jobs", "1"]) == 0
    assert "for 36 images on 1 core;" in capsys.readouterr().out
    assert not [*tmp_path.iterdir(), *cache_directory.iterdir()]


def test_shared_features_count_in_the_first_notebook_that_needs_them():
    work = count_work(make_sizes("00", "02", "07"))
    assert work["00"]["features"] == 318 * 3 * 256  # leaves x repeats x atoms
    assert work["02"]["coding"] == work["07"]["coding"] == 0
    assert count_work(make_sizes("07"))["07"]["coding"] == work["00"]["coding"]


@pytest.mark.parametrize(
    "given", [{"repeats": 6}, {"n_atoms": 512}, {"resolution": 1024}, {"data": "synthetic:800"}]
)
def test_estimate_grows_with_each_size(given, monkeypatch):
    monkeypatch.setattr(estimate, "measure_speed", lambda _: MachineSpeed(1, 1, 1))
    small, large = (estimate_run(make_sizes(jobs=1, **each)) for each in ({}, given))
    assert large.seconds > small.seconds and large.cache_bytes > small.cache_bytes


def test_estimate_scales_with_the_machine(monkeypatch):
    def estimate_seconds(*speed):
        monkeypatch.setattr(estimate, "measure_speed", lambda _: MachineSpeed(*speed))
        return estimate_run(make_sizes("03", jobs=4)).seconds

    reference = estimate_seconds(1, 1, 1)
    assert estimate_seconds(0.5, 0.5, 1) == pytest.approx(2 * reference)
    assert reference / 4 < estimate_seconds(1, 1, 4) < reference


def test_every_notebook_has_serial_seconds():
    assert {path.stem[:2] for path in find_notebooks()} < estimate.SERIAL_SECONDS.keys()


@pytest.mark.parametrize(
    ("core_count", "given", "expected"),
    [
        (2, {}, 3),
        (64, {}, 4),
        (1, {}, 1),
        (8, {"profile": "paper", "data": "synthetic:100"}, 1),
        (8, {"data": "synthetic:2000"}, 1),
        (8, {"n_atoms": 1024}, 1),
        (8, {"resolution": 1024}, 1),
        (8, {"jobs": 2}, 1),
    ],
)
def test_only_small_notebooks_run_concurrently(core_count, given, expected, monkeypatch):
    monkeypatch.setattr(estimate, "count_workers", lambda _: core_count)
    assert count_concurrent_notebooks(make_sizes(**given)) == expected


def test_unknown_profile_is_refused():
    with pytest.raises(InputError, match="quick or paper"):
        resolve_sizes({Path("00_overview.ipynb"): {"data": "synthetic", "profile": "fast"}})
