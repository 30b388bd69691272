"""Options are parsed alike for functions and job files, and appear in their docstrings."""

import inspect

import numpy as np
import pytest

import mrhmm_geo as mg
from mrhmm_geo import options
from mrhmm_geo.jobs.job_file import load_job

GROUP_BY_OPTION = {
    name: group for group in options.list_groups() for name in options.get_declarations(group)
}
BOOLEAN_OPTIONS = [
    name
    for name, group in GROUP_BY_OPTION.items()
    if options.parse_options(group, {})[name] is False
]


def parse_value(name, value):
    return options.parse_options(GROUP_BY_OPTION[name], {name: value})[name]


@pytest.mark.parametrize("name", BOOLEAN_OPTIONS)
def test_parse_options_accepts_only_booleans_for_a_boolean(name):
    for value in True, np.True_, 1, np.int64(1):
        assert parse_value(name, value) is True
    for value in False, np.False_, 0, None:
        assert parse_value(name, value) is False
    for value in "false", "owned", "", 2, 0.5, [False], np.array([True, False]):
        with pytest.raises(mg.InputError, match="expected a boolean"):
            parse_value(name, value)


@pytest.mark.parametrize("name", sorted(set(GROUP_BY_OPTION) - {"client"}))
def test_parse_options_rejects_an_unrelated_type(name):
    invalid_mapping = {1: None} if name == "min_area" else {1: 2}  # a class code has an area
    invalid_values = [object(), b"1234", invalid_mapping, [None]]
    if name not in BOOLEAN_OPTIONS:
        invalid_values.append(True)
    for value in invalid_values:
        with pytest.raises(mg.InputError, match=f"`{name}` is .*; expected"):
            parse_value(name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [("seed", "1"), ("workers", 1.5), ("bands", {3, 1}), ("extent", (0, 0, np.nan, 1))],
)
def test_parse_options_rejects_an_invalid_value(name, value):
    with pytest.raises(mg.InputError, match="expected"):
        parse_value(name, value)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("overwrite", "own", "own"),
        ("seed", np.int64(3), 3),
        ("unlabelled", np.float32(0), 0.0),
        ("bands", np.array([3, 1]), (3, 1)),
    ],
)
def test_parse_options_returns_builtin_types(name, value, expected):
    assert repr(parse_value(name, value)) == repr(expected)


@pytest.mark.slow
def test_classify_rejects_a_misspelt_overwrite(ortho, model_file, tmp_path):
    (output := tmp_path / "map.tif").write_text("user data")
    with pytest.raises(mg.InputError, match="or 'own'"):
        mg.classify(ortho, model_file, output, overwrite="owned")
    assert output.read_text() == "user data"


@pytest.mark.parametrize(
    "keys", [{"stack": "false"}, {"mask": True}, {"train": {"labels": "a", "unlabelled": False}}]
)
def test_load_job_applies_the_option_types(keys):
    with pytest.raises(mg.InputError, match="expected"):
        load_job({"images": "ortho", "model": "model.npz", "output": "map.tif"} | keys)


def test_accept_options_extends_the_parameters_section():
    @options.accept_options(options.PlanOptions)
    def write_output(path, **options):
        """Write a file.

        Parameters
        ----------
        path : str
            The output.
        force : bool
            A specific description.
        **options
            See elsewhere.

        Returns
        -------
        dict
        """

    expected = """Write a file.

    Parameters
    ----------
    path : str
        The output.
    force : bool
        A specific description.
    overwrite : bool or 'own', default=False
        Replace an existing output. In Python, 'own' replaces only an unedited output of the same
        kind.
    dry_run : bool, default=False
        Validate the inputs and count the tiles, but write nothing.

    Returns
    -------
    dict"""
    assert write_output.__doc__ == inspect.cleandoc(expected)


def test_accept_options_creates_a_missing_parameters_section():
    @options.accept_options(options.FileOptions)
    def read_input(**options):
        """Read a file.

        Returns
        -------
        dict
        """

    assert read_input.__doc__.startswith(
        "Read a file.\n\nParameters\n----------\nbands : sequence of int, optional\n"
    )
    assert "\nnodata : float or 'none', optional\n" in read_input.__doc__
    assert read_input.__doc__.endswith("\n\nReturns\n-------\ndict")


def test_accept_options_passes_defaults_and_rejects_unknown_keywords():
    @options.accept_options(options.WriteOptions)
    def get_options(**options):
        return options

    assert get_options(force=1) == {"overwrite": False, "force": True}
    with pytest.raises(TypeError, match="forced"):
        get_options(forced=True)
