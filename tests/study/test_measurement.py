import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image
from scipy.special import ellipe

from leafkit.data.catalog import load_catalog
from leafkit.data.scale import read_scanner_dpi
from leafkit.errors import ImageError, InputError
from leafkit.preprocessing.overrides import clear_override, set_override
from leafkit.show.measurement import write_measurements
from leafkit.study.export import prepare_collection
from leafkit.study.measurement import measure_leaves, summarize_measurements

TAG = ExifTags.Base
BLADE_AREA, HOLE_AREA, PETIOLE_AREA = np.pi * 70 * 140, np.pi * 6**2, 6 * 70


def draw_alpha(angle=0, zoom=1, *, has_petiole=True, oversampling=4):
    """Return the coverage of an ellipse of 140 by 280 px, with a hole, in 500 by 500 px."""
    side = round(500 * zoom)
    axis = (np.arange(side * oversampling) + 0.5) / (zoom * oversampling) - 250
    points = (axis + 1j * axis[:, None]).astype(np.complex64) * np.exp(1j * np.radians(angle))
    inside = (np.hypot(points.real / 70, points.imag / 140) < 1) & (abs(points - 30) > 6)
    inside |= has_petiole & (abs(points.real) < 3) & (abs(points.imag - 170) < 40)
    return cv2.resize(inside.astype(np.float32), (side, side), interpolation=cv2.INTER_AREA)


def save_scan(path, alpha=None, *, paper=(235, 232, 225), **options):
    alpha = cv2.GaussianBlur(draw_alpha() if alpha is None else alpha, (0, 0), 0.6)[..., None]
    pixels = paper + alpha * np.subtract((50, 100, 40), paper)
    Image.fromarray(pixels.round().astype(np.uint8)).save(path, **options)
    return path


def make_exif(model=None, **tags):
    exif = Image.Exif()
    if model:
        exif[TAG.Model] = model
    exif.get_ifd(ExifTags.IFD.Exif).update({TAG[name]: value for name, value in tags.items()})
    return exif


@pytest.mark.parametrize(
    ("angle", "zoom", "paper"),
    [(0, 1, (255, 255, 255)), (37, 1, (225, 110, 150)), (200, 0.5, (200, 200, 200))],
)
def test_measure_leaves_matches_analytic_leaf(tmp_path, angle, zoom, paper):
    path = save_scan(tmp_path / "scan.png", draw_alpha(angle, zoom), paper=paper)
    (row,) = measure_leaves(path, dpi=254 * zoom, jobs=1).itertuples()  # 100 px per cm at zoom 1
    assert (row.leaf_index, row.scale_source, row.error) == (0, "dpi argument", "")
    assert row.area_cm2 == pytest.approx((BLADE_AREA - HOLE_AREA) / 100**2, rel=0.004)
    assert row.area_px == pytest.approx((BLADE_AREA - HOLE_AREA) * zoom**2, rel=0.004)
    assert row.area_with_petiole_px - row.area_px == pytest.approx(PETIOLE_AREA * zoom**2, rel=0.15)
    assert row.hole_area_px == pytest.approx(HOLE_AREA * zoom**2, rel=0.15)
    expected = (2.8, 1.4, 4 * 1.4 * ellipe(0.75))
    assert (row.length_cm, row.width_cm, row.perimeter_cm) == pytest.approx(expected, rel=0.015)
    assert not row.toothed if zoom == 1 else row.toothed is pd.NA
    assert np.isnan(row.asymmetry)  # there is no midvein


def test_measure_leaves_reports_source_pixels_for_reduced_leaf(tmp_path):
    path = save_scan(tmp_path / "scan.jpg", draw_alpha(zoom=5, oversampling=1), dpi=(600, 600))
    (row,) = measure_leaves(path, leaves="largest", jobs=1).itertuples()
    assert row.area_px == pytest.approx(25 * (BLADE_AREA - HOLE_AREA), rel=0.004)
    assert row.width_cm == pytest.approx(700 / 600 * 2.54, rel=0.004)


def test_measure_leaves_does_not_report_pixel_steps_as_teeth(tmp_path):
    Image.fromarray(draw_alpha(20, 0.5) < 0.5).save(path := tmp_path / "silhouette.png")
    assert measure_leaves(path, jobs=1)["toothed"].isna().all()


def test_measure_leaves_lists_each_leaf_and_each_failure(tmp_path):
    pair = np.hstack([draw_alpha(), np.pad(draw_alpha(zoom=0.8), 50)])
    sheet = save_scan(tmp_path / "sheet.png", pair)
    (tmp_path / "broken.jpg").write_text("text")
    noise = np.random.default_rng(0).integers(100, 130, (300, 300), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "empty.png")
    paths = [str(tmp_path / name) for name in ("broken.jpg", "sheet.png", "empty.png")]
    catalog = pd.DataFrame({"path": paths, "species": ["Acer rubrum", "Rosa canina", None]})
    table = measure_leaves(catalog.assign(dpi=[None, 254, 254]), jobs=1)
    assert table["leaf_index"].tolist() == [pd.NA, 0, 1, pd.NA]
    assert table["genus"].tolist() == ["Acer", "Rosa", "Rosa", pd.NA]
    assert table["scale_source"].tolist() == ["none", *["catalogue"] * 3]
    np.testing.assert_allclose(table["width_cm"], [np.nan, 1.4, 1.12, np.nan], rtol=0.01)
    assert table["area_px"].isna().tolist() == (table["error"] != "").tolist()
    assert "Not measured: 2" in summarize_measurements(table)

    selected = measure_leaves(pd.DataFrame({"path": [str(sheet)], "leaf_index": [1]}), jobs=1)
    assert selected["area_px"].tolist() == [table["area_px"][2]]
    assert selected["area_cm2"].isna().all()
    set_override(sheet, leaf_index=0, exclude=True)
    errors = measure_leaves(sheet, jobs=1)["error"].tolist()
    clear_override(sheet)
    assert errors == ["excluded by the user", ""]


def test_measure_leaves_follows_mask_file_and_removes_its_petiole(tmp_path):
    path = save_scan(tmp_path / "scan.png")
    (masks := tmp_path / "masks").mkdir()
    Image.fromarray(mask := np.pad(draw_alpha(zoom=0.8), 50) > 0.5).save(masks / "scan.png")
    (row,) = measure_leaves(path, masks=masks, jobs=1).itertuples()
    assert row.area_with_petiole_px == pytest.approx(mask.sum(), rel=0.003)
    assert row.length_px == pytest.approx(0.8 * 280, rel=0.02)


def test_measure_leaves_refuses_prepared_image(tmp_path):
    prepared = prepare_collection(save_scan(tmp_path / "a.png"), tmp_path / "out", jobs=1)
    table = measure_leaves(prepared.output_directory / "catalog.csv", dpi=300, jobs=1)
    assert "measure its original" in table["error"][0]


@pytest.mark.parametrize("dpi", [0, -300, float("nan"), float("inf"), "300", True])
def test_measure_leaves_rejects_invalid_dpi(dpi):
    with pytest.raises(InputError, match="dpi must be"):
        measure_leaves("synthetic", dpi=dpi)


def test_measure_leaves_matches_imagej_areas(real_data):
    for sheet in pd.read_csv(real_data / "sheets/expected.csv").dropna().itertuples():
        table = measure_leaves(real_data / "sheets" / sheet.file, jobs=1)
        expected = sorted(map(float, sheet.areas_cm2.split("|")))
        assert sorted(table["area_with_petiole_cm2"]) == pytest.approx(expected, rel=0.01)
        assert sorted(table["area_cm2"]) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize(
    ("dpi", "exif", "expected"),
    [
        (600, make_exif(), 600),
        (300, make_exif("CanoScan LiDE 200"), 300),
        (72, make_exif("CanoScan LiDE 200"), None),
        (600, make_exif("CanoScan LiDE 200", ExifImageWidth=80), None),
        (300, make_exif("NIKON D850"), None),
        (600, make_exif(ExposureTime=0.01), None),
        *((dpi, make_exif(), None) for dpi in (1, 72, 96, 180, 240, 300, 350)),
    ],
)
def test_read_scanner_dpi_ignores_nominal_values(tmp_path, suffix, dpi, exif, expected):
    path = tmp_path / f"scan{suffix}"
    Image.new("L", (40, 30)).save(path, dpi=(dpi, dpi), exif=exif.tobytes())
    assert read_scanner_dpi(path) == expected


def test_read_scanner_dpi_refuses_unequal_resolutions(tmp_path):
    Image.new("L", (40, 30)).save(path := tmp_path / "scan.png", dpi=(600, 300))
    with pytest.raises(ImageError, match="600 by 300 dpi"):
        read_scanner_dpi(path)


def test_write_measurements_does_not_read_its_outputs_or_replace_modified_ones(tmp_path):
    scan = save_scan(tmp_path / "=$a_$.png", dpi=(200, 200))
    out, overlay = tmp_path / "leaves.csv", tmp_path / "__a___leaf0.png"
    for _ in range(2):
        table = write_measurements(tmp_path, out, overlays=tmp_path, jobs=1)
        assert table["overlay"].tolist() == [overlay.name]
    assert load_catalog(tmp_path)["path"].tolist() == [str(scan)]
    assert pd.read_csv(out)["width_cm"].tolist() == pytest.approx([140 / 200 * 2.54], rel=0.01)
    pixels = np.asarray(Image.open(overlay).convert("RGB"))
    assert (pixels[:, : pixels.shape[1] // 3] == (0, 0, 255)).all(axis=2).any()  # the width line

    for path in (overlay, out):
        path.write_text("edited")
        with pytest.raises(InputError, match=f"{path.name} was modified"):
            write_measurements(tmp_path, out, overlays=tmp_path, jobs=1)
        assert path.read_text() == "edited"
