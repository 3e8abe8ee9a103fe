"""Scores are unchanged by killed processes, cache faults and clusters."""

import errno
import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from leafkit import InputError, _cache, evaluate, set_override
from leafkit._io import write_atomically


@pytest.fixture(scope="module")
def options(small):
    return small | {"catalog": "synthetic:120", "repeats": 3, "min_images": 8}


@pytest.fixture(scope="module")
def expected(options):
    return np.concatenate(evaluate(**options).scores)


def start_evaluation(options):
    code = (
        "import json, leafkit, numpy, sys;"
        "scores = leafkit.evaluate(**json.loads(sys.argv[1])).scores;"
        "print(json.dumps(numpy.concatenate(scores).tolist()))"
    )
    return subprocess.Popen(
        [sys.executable, "-c", code, json.dumps(options)], stdout=subprocess.PIPE
    )


def wait_for_entries(count):
    for _ in range(12_000):
        if len(_cache.list_entries()) >= count:
            return
        time.sleep(0.01)
    pytest.fail(f"timeout while waiting for {count} cache entries")


def test_evaluate_resumes_after_kill_and_shares_cache_between_processes(
    options, expected, empty_cache
):
    empty_cache()
    for count in (40, 200):
        with start_evaluation(options) as run:
            wait_for_entries(count)
            run.kill()
        assert run.returncode != 0
    for run in [start_evaluation(options), start_evaluation(options)]:
        np.testing.assert_array_equal(json.loads(run.communicate()[0]), expected)


def test_evaluate_recomputes_corrupt_cache_entries(options, expected, empty_cache):
    empty_cache()
    evaluate(**options)
    for index, (_, size, path) in enumerate(_cache.list_entries()):
        content = bytearray(path.read_bytes())
        content[size // 2] ^= 0xFF
        path.write_bytes([content, content[: size // 2], b""][index % 3])
    np.testing.assert_array_equal(np.concatenate(evaluate(**options).scores), expected)


def test_evaluate_returns_same_scores_when_cache_write_fails(
    options, expected, empty_cache, monkeypatch, caplog
):
    @contextmanager
    def write_partially(path):
        with write_atomically(path) as temporary_path:
            yield temporary_path
            raise OSError(errno.ENOSPC, "No space left on device")

    cache_directory = empty_cache()
    monkeypatch.setattr(_cache, "write_atomically", write_partially)
    scores = evaluate(**options | {"repeats": 1}).scores[0]
    np.testing.assert_array_equal(scores, expected[: len(scores)])
    assert "No space left" in caplog.text
    assert not [path for path in cache_directory.rglob("*") if path.is_file()]


def test_evict_entries_enforces_limit_and_keeps_other_files(empty_cache, monkeypatch):
    (user_file := empty_cache() / "notes.npz").write_text("mine")
    monkeypatch.setenv("LEAFKIT_CACHE_GB", "0.0001")
    for number in range(40):
        _cache.get_or_compute(f"{number:032x}", lambda: {"values": np.zeros(1000)})
    assert 50_000 < sum(size for _, size, _ in _cache.list_entries()) <= 100_000
    _cache.evict_entries(0)
    assert not _cache.list_entries() and user_file.read_text() == "mine"


@pytest.mark.parametrize("kill", [False, True])
def test_evaluate_on_cluster_equals_local_result(options, expected, empty_cache, kill):
    distributed = pytest.importorskip("distributed")
    empty_cache()
    cluster_options = {"host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=0, processes=True, **cluster_options) as cluster:
        address = cluster.scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--no-nanny"]
        command += ["--nthreads", "1", "--no-dashboard", "--host", "127.0.0.1"]
        workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
        killer = threading.Thread(target=lambda: (wait_for_entries(60), kill and workers[0].kill()))
        try:
            cluster.wait_for_workers(2, 60)
            killer.start()
            result = evaluate(scheduler=address, **options)
            assert len(cluster.scheduler.workers) == 2 - kill
            assert cluster.scheduler.n_tasks > 100
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    np.testing.assert_array_equal(np.concatenate(result.scores), expected)


@pytest.fixture(scope="module")
def isolated_client(tmp_path_factory):
    """A client of one worker process that shares neither overrides nor a cache with it."""
    distributed = pytest.importorskip("distributed")
    names = ("LEAFKIT_CACHE", "LEAFKIT_OVERRIDES")
    environment = {name: str(tmp_path_factory.mktemp("worker")) for name in names}
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=1, env=environment, **settings) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_evaluate_on_cluster_uses_client_overrides(
    isolated_client, tree, tmp_path, monkeypatch, empty_cache
):
    monkeypatch.setenv("LEAFKIT_OVERRIDES", str(tmp_path))
    excluded_path, rotated_path = map(str, sorted(tree.rglob("*.png"))[:2])
    set_override(excluded_path, exclude=True)
    set_override(rotated_path, rotation=70)
    options = {"method": "traits", "resolution": 48, "min_images": 4, "repeats": 1, "jobs": 1}
    local = evaluate(tree, **options)
    empty_cache()
    remote = evaluate(tree, scheduler=isolated_client, **options)
    assert remote.left_out["path"].tolist() == [excluded_path]
    np.testing.assert_array_equal(remote.scores[0], local.scores[0])


def test_evaluate_rejects_worker_with_different_code(isolated_client, tree, monkeypatch):
    monkeypatch.setattr("leafkit.preprocessing.loading._MIN_GREY_RANGE", 13)
    with pytest.raises(InputError, match="worker's code differs"):
        evaluate(tree, method="traits", resolution=48, min_images=4, scheduler=isolated_client)
