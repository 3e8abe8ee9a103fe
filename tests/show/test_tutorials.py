import os
import runpy
import shutil
from types import SimpleNamespace

import nbformat
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from PIL import Image

from leafkit import set_override
from leafkit.batch.runner import NOTEBOOK_DIRECTORY
from leafkit.data.synthetic.slides import draw_sheet
from leafkit.show.exercises import check_answer

SOLUTIONS = sorted(NOTEBOOK_DIRECTORY.glob("tutorials/solutions/*.ipynb"))


@pytest.mark.parametrize("path", SOLUTIONS, ids=lambda path: path.stem)
def test_check_answer_accepts_solutions_and_rejects_wrong_or_missing_answers(path, capsys):
    make_student_version = runpy.run_path(
        NOTEBOOK_DIRECTORY / "tutorials/make_student_versions.py"
    )["make_student_version"]
    student = (NOTEBOOK_DIRECTORY / "tutorials" / path.name).read_text("utf-8")
    assert student == make_student_version(path.read_text("utf-8")) and "# solution" not in student
    namespace, statuses = {}, []
    pairs = zip(nbformat.read(path, 4).cells, nbformat.reads(student, 4).cells, strict=True)
    for solution_cell, student_cell in pairs:
        if solution_cell.source != student_cell.source:
            for code in (
                solution_cell.source,
                student_cell.source.replace("...", "-7"),
                student_cell.source,
            ):
                capsys.readouterr()
                exec(code, namespace)
                statuses.append(capsys.readouterr().out.split(".")[0].strip())
        elif solution_cell.cell_type == "code":
            exec(solution_cell.source, namespace)
            exec(solution_cell.source, namespace)  # any cell can be run twice
    pyplot.close("all")
    assert statuses == ["Right!", "Not yet", "Not answered yet"] * 3


def test_tutorial_5_survives_excluded_and_truncated_photographs_and_splits_scans(
    tree, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("LEAFKIT_OVERRIDES", str(tmp_path / "overrides"))
    paths = sorted(shutil.copytree(tree, tmp_path / "my leaves").rglob("*.png"))
    set_override(paths[0], exclude=True)
    os.truncate(paths[1], 200)
    shutil.copy(paths[1], tmp_path / "mystery.png")
    Image.fromarray(draw_sheet(3, width=800).image).save(paths[2])
    (tmp_path / "tutorials").mkdir()
    monkeypatch.chdir(tmp_path / "tutorials")
    monkeypatch.setenv("PWD", str(tmp_path))  # the directory in which Jupyter was started
    namespace = {}
    for cell in nbformat.read(SOLUTIONS[4], 4).cells:
        if cell.cell_type == "code":
            code = cell.source.replace("None, None", '"my leaves", "mystery.png"')
            exec(code.replace('"largest"', '"all"'), namespace)
    pyplot.close("all")
    output = capsys.readouterr().out
    assert "36 leaves are usable" in output  # 33 photographs, and 3 leaves of the scan
    for expected in (f"{paths[0]}: excluded", f"{paths[1]}: truncated", "mystery.png: truncated"):
        assert expected in output
    assert len(namespace["tiles"]) == 6


CONFUSION_MATRIX = pd.DataFrame(np.diag([0.9, 0.2, 0.5]), index=["Aceae", "Beceae", "Ceceae"])
GAIN_TABLE = pd.DataFrame({"low": [-0.5]}, index=["discriminative"])
ZONES = pd.DataFrame(
    {"band": ["margin", "interior"], "level": "apex", "share": [0.6, 0.3], "others": [0.6, 0.1]}
)


@pytest.mark.parametrize(
    ("exercise", "context", "right_answers", "wrong_answers"),
    [
        (
            "2.1",
            [SimpleNamespace(classes=range(7))],
            [1 / 7, 0.14, 0.143],
            [0.13, 0.15, 14, [0.14]],
        ),
        ("2.2", [CONFUSION_MATRIX], ["Beceae", "beceae", " BECEAE "], ["Aceae", "B", 1]),
        ("2.3", [], ["b", "B", "b)"], ["a", "ab", "", 2]),
        (
            "3.1",
            [ZONES],
            [("interior", "apex"), ["Interior", "Apex"]],
            [("margin", "apex"), "apex"],
        ),
        (  # printed as 81% and 40%
            "3.3",
            [SimpleNamespace(accuracy=0.8149), SimpleNamespace(accuracy=0.3951)],
            [0.4198, 0.42, 0.81 - 0.40],
            [0.40, 0.44, -0.42, 42],
        ),
        ("4.2", [np.array([1, 1, 0])], [2 / 3, 0.67, np.float32(0.667)], [0.33, 0.7, np.nan]),
        ("4.3", [GAIN_TABLE], [False, np.False_, "false"], [True, np.True_, None, "True"]),
    ],
)
def test_check_answer_accepts_equivalent_answers_only(
    exercise, context, right_answers, wrong_answers, capsys
):
    for answer in [*right_answers, *wrong_answers]:
        check_answer(exercise, answer, *context)
    statuses = [line == "Right!" for line in capsys.readouterr().out.splitlines()]
    assert statuses == [True] * len(right_answers) + [False] * len(wrong_answers)
