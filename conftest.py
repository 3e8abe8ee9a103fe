import os
from itertools import product
from pathlib import Path

import cv2
import matplotlib
import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """Other people's images and names, which the repository does not hold."""
    default = Path(__file__).parents[1] / "shared" / "data"
    directory = Path(os.environ.get("LEAFKIT_TEST_DATA", default))
    if not directory.is_dir():
        pytest.skip("no real data: set LEAFKIT_TEST_DATA")
    return directory


@pytest.fixture(scope="session", autouse=True)
def private_directories(tmp_path_factory):
    """Keep the tests away from the user's own cache, overrides and downloads."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("LEAFKIT_CACHE", "LEAFKIT_OVERRIDES", "LEAFKIT_DOWNLOADS"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name.lower())))
        patch.setenv("LEAFKIT_SEGMENTER", "classical")
        yield


@pytest.fixture(scope="session")
def small():
    """Settings at which the paper's method takes a moment."""
    return {"resolution": 96, "n_atoms": 24, "n_batches": 5, "min_images": 4, "prepare": False}


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    """Family/Genus species/N.png: three families of four species, whose leaves differ plainly."""
    root = tmp_path_factory.mktemp("tree")
    rng = np.random.default_rng(0)
    genera = {"Rosaceae": "Rosa", "Fagaceae": "Quercus", "Salicaceae": "Salix"}
    for index, (family, genus) in enumerate(genera.items()):
        for epithet, number in product(("alba", "nigra", "rubra", "glauca"), range(3)):
            image = np.full((160, 120), 255, np.uint8)
            axes = (22 + 12 * index + int(rng.integers(5)), 66)
            mask = cv2.ellipse(np.zeros_like(image), (60, 80), axes, 0, 0, 360, 1, -1) > 0
            y, x = np.indices(image.shape)
            waves = np.sin((x, y, x + y)[index] * rng.uniform(0.5, 0.7) + rng.uniform(0, 6))
            image[mask] = (120 + 50 * waves + rng.normal(0, 4, image.shape))[mask]
            (directory := root / family / f"{genus} {epithet}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(directory / f"{number}.png")
    return root


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    """Call it to go on with a new, empty cache; it returns the directory."""

    def switch_cache():
        monkeypatch.setenv("LEAFKIT_CACHE", str(directory := tmp_path_factory.mktemp("cache")))
        return directory

    return switch_cache


@pytest.fixture(autouse=True)
def doctest_directory(request):
    """Run each doctest in an empty working directory."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
