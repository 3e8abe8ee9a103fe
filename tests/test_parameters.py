import ast

import numpy as np
import papermill
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leafkit import InputError
from leafkit._parameters import parse_notebook_parameter, parse_parameter
from leafkit.batch.runner import find_notebooks
from leafkit.cli import main


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        ("no", bool, False),
        ("FALSE", bool, False),
        ("yes", bool, True),
        (np.False_, bool, False),
        ("64,128", list[int], [64, 128]),
        ("[64, 128]", list[int], [64, 128]),
        ("64", list[int], [64]),
        (64, list[int], [64]),
        ("paper, traits", list[str] | None, ["paper", "traits"]),
        ("[paper,traits]", list[str], ["paper", "traits"]),
        ('[("A", "B")]', list[list[str]], [["A", "B"]]),
        ("None", str | None, None),
        ("2024", str, "2024"),
        ("1e-3", float, 0.001),
        (np.int64(3), int, 3),
        ("(1, 2)", object, (1, 2)),
    ],
)
def test_parse_parameter_returns_the_declared_type(value, annotation, expected):
    parsed = parse_parameter("x", value, annotation)
    assert parsed == expected and type(parsed) is type(expected)


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        *((text, int) for text in ("1,024", "1.024", "2.5", "many", "none", 2.5, True)),
        *((text, float) for text in ("0,15", "nan", "inf", "")),
        ("maybe", bool),
        ("64,big", list[int]),
        (3, str),
    ],
)
def test_parse_parameter_names_the_parameter_and_the_rejected_value(value, annotation):
    with pytest.raises(InputError, match=f"n_atoms must be .*; got {value!r}"):
        parse_parameter("n_atoms", value, annotation)


@given(st.lists(st.integers(), min_size=1))
def test_parse_parameter_reads_integer_lists_in_both_notations(values):
    for text in (repr(values), ",".join(map(str, values))):
        assert parse_parameter("x", text, list[int]) == values


@pytest.mark.parametrize("path", find_notebooks(), ids=lambda path: path.stem)
def test_every_notebook_parameter_declares_a_type(path):
    for declaration in papermill.inspect_notebook(path).values():
        default = ast.literal_eval(declaration["default"])
        assert default is not None or declaration["inferred_type_name"] != "None"
        assert parse_notebook_parameter(default, declaration) == default


@pytest.mark.parametrize("pair", [("n_atoms", "1,024"), ("penalty", "0,15"), ("repeats", "2.5")])
def test_command_line_rejects_a_value_of_the_wrong_type(tree, capsys, pair):
    assert main(["evaluate", str(tree), "-p", *pair]) == 1
    assert f"{pair[0]} must be" in capsys.readouterr().err
