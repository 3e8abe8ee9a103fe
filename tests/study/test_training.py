import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.naive_bayes import GaussianNB

import leafkit
from leafkit import InputError, load_model, save_model, train
from leafkit.models.method import get_method


@pytest.fixture(scope="module")
def model(tree):
    return train(tree, method="traits", min_images=4, repeats=1)


@pytest.fixture(scope="module")
def query_image(tree):
    """A mirrored training image."""
    return np.asarray(Image.open(tree / "Fagaceae/Quercus alba/0.png"))[:, ::-1]


def test_identify_returns_class_and_source_specimen_of_mirrored_image(model, query_image):
    (prediction,) = model.identify(query_image)
    assert next(iter(prediction.suggestions)) == "Fagaceae" and not prediction.unfamiliar
    assert sum(prediction.suggestions.values()) == pytest.approx(1)
    assert prediction.similar[0][:3] == ("0.png", "Quercus alba", "Fagaceae")
    assert "species kept together" in model.metadata.validation.protocol


def test_identify_preserves_odds_among_candidates(model, query_image):
    unrestricted = model.identify(query_image)[0].suggestions
    restricted = model.identify(query_image, candidates=["rosaceae, Salicaceae "], top=5)[
        0
    ].suggestions
    total = unrestricted["Rosaceae"] + unrestricted["Salicaceae"]
    assert restricted == pytest.approx(
        {name: unrestricted[name] / total for name in ("Rosaceae", "Salicaceae")}
    )
    with pytest.raises(InputError, match="does not know Rosacea; it has Rosaceae"):
        model.identify(query_image, candidates="Rosacea")


def test_identify_flags_noise_and_continues_after_unreadable_image(model, query_image, tmp_path):
    noise = np.random.default_rng(0).random((150, 150))
    predictions = model.identify([noise, tmp_path / "gone.jpg", np.ones((50, 50)), query_image])
    assert predictions[0].unfamiliar and predictions[3].suggestions
    assert [each.error for each in predictions] == [
        "",
        "the file is missing",
        "the image is blank",
        "",
    ]


@pytest.mark.parametrize(
    "method", ["paper", "outline", "shape-context", "bag-of-words", "traits", "characters"]
)
def test_load_model_predicts_identically_without_training_images(
    tree, query_image, tmp_path, method
):
    root = shutil.copytree(tree, tmp_path / "tree")
    sparse = {"n_atoms": 16, "n_batches": 3}
    settings = {"paper": sparse, "outline": sparse, "bag-of-words": {"n_words": 10}}.get(method, {})
    model = train(root, method=method, min_images=4, repeats=1, **settings)
    save_model(model, tmp_path / "model")
    shutil.rmtree(root)
    before, after = (
        each.identify(query_image)[0] for each in (model, load_model(tmp_path / "model"))
    )
    assert (before.suggestions, before.similar) == (after.suggestions, after.similar)
    assert load_model(tmp_path / "model").metadata == model.metadata
    assert str(tmp_path).encode() not in (tmp_path / "model").read_bytes()


def test_train_splits_by_specimen_when_classes_have_one_species(tree):
    catalog = leafkit.load_catalog(tree)
    model = train(catalog[catalog["species"].str.endswith("alba")], method="traits", min_images=3)
    assert len(model.model.classes) == 3 and "by specimen" in repr(model)


def test_train_on_prepared_images_prepares_unknown_images(tree, query_image, tmp_path):
    leafkit.prepare_collection(tree, tmp_path / "prepared", resolution=64, jobs=1)
    options = {"method": "traits", "min_images": 4, "repeats": 1, "resolution": 64, "jobs": 1}
    for source, is_upright in ((tmp_path / "prepared", True), (tree, False)):
        model = train(source, prepare=False, **options)
        height, width = model.identify(np.rot90(query_image))[0].picture.shape
        assert (height > width) is is_upright


def test_train_excludes_and_names_image_that_fails_to_encode(tree, monkeypatch, empty_cache):
    options = {"resolution": 64, "prepare": False}
    failing_image = leafkit.load_leaf(tree / "Fagaceae/Quercus alba/1.png", **options).grey
    encoder_class = type(get_method("traits").encoder)
    encode = encoder_class.encode

    def encode_or_fail(self, leaf):
        if np.array_equal(leaf.grey, failing_image):
            raise MemoryError
        return encode(self, leaf)

    empty_cache()
    monkeypatch.setattr(encoder_class, "encode", encode_or_fail)
    model = train(tree, method="traits", min_images=4, repeats=1, jobs=1, **options)
    (line,) = model.metadata.left_out
    assert len(model.specimens) == 35 and line.startswith("1.png: ") and "memory" in line


def test_load_model_rejects_damaged_newer_and_pickled_files(model, tmp_path):
    save_model(model, path := tmp_path / "model.npz")
    arrays, content = dict(np.load(path)), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    for damaged in (content, content[:1000], b""):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            load_model(path)
    np.savez(path, **arrays | {"references": np.array([print], object)})
    with pytest.raises(InputError, match="damaged"):
        load_model(path)
    np.savez(path, leafkit=np.frombuffer(b'{"format": 3}', np.uint8))
    with pytest.raises(InputError, match="newer leafkit"):
        load_model(path)


def test_save_model_keeps_existing_file_when_write_fails(model, tmp_path, monkeypatch):
    save_model(model, path := tmp_path / "model")
    before = path.read_bytes()
    monkeypatch.setattr(np, "savez", lambda file, **_: (file.write(b"half"), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        save_model(model, path)
    assert path.read_bytes() == before and [
        entry for entry in tmp_path.iterdir() if not entry.name.startswith(".leafkit-manifest")
    ] == [path]


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("paper", {"n_atoms": 8, "n_batches": 2, "C": 3.0, "gamma": 0.5, "levels": 2}),
        ("traits", {"alpha": 2.0}),
    ],
)
def test_save_model_keeps_classifier_and_kernel_settings(
    tree, query_image, tmp_path, method, settings
):
    model = train(tree, method=method, min_images=4, repeats=1, resolution=64, jobs=1, **settings)
    save_model(model, tmp_path / "model")
    fitted = (loaded := load_model(tmp_path / "model")).model
    stored = leafkit.Method(method, fitted.encoder, fitted.classifier, fitted.compare)
    assert stored.get_settings().items() >= settings.items()
    assert loaded.identify(query_image)[0].suggestions == model.identify(query_image)[0].suggestions


def test_train_accepts_own_method_but_cannot_save_it(tree, query_image, tmp_path):
    method = leafkit.Method("traits", lambda leaf: [leaf.grey.shape[1], 1], GaussianNB())
    model = train(tree, method=method, min_images=4, repeats=1, resolution=64, jobs=1)
    (prediction,) = model.identify(query_image)
    assert prediction.best_taxon == prediction.similar[0].taxon == "Fagaceae"
    with pytest.raises(InputError, match="your own method 'traits' cannot be saved"):
        save_model(model, tmp_path / "model")
    assert not (tmp_path / "model").exists()
