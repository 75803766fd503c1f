"""Designs and contrasts in each form, against statsmodels, SciPy and FSL's own files."""

import contextlib
import subprocess
import sys

import numpy as np
import pandas
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.anova import anova_lm

from napari_medgpu.errors import MedGPUError
from napari_medgpu.stats.designs.design import build_design

N = 24
NAMELESS = [""] * N
RNG = np.random.default_rng(0)
Y = RNG.normal(size=N)
TABLE = pandas.DataFrame(
    {
        "participant_id": [f"sub-{n}" for n in range(1, N + 1)],
        "group": ["patients"] * 10 + ["controls"] * 14,
        "dose": ["low", "high", "none"] * 7 + ["low"] * 3,
        "age": RNG.uniform(20, 70, N),
        "site": [1, 2, 3, 3] * 6,
    }
)


def fit(design, y=Y, index=0):
    """The contrast's effect, and its t or F, by the textbook's formulas."""
    matrix, contrast = design.matrix, design.contrasts[index]
    inverse, weights = np.linalg.pinv(matrix, rtol=1e-10), contrast.weights
    np.testing.assert_allclose(weights @ inverse @ matrix, weights, atol=1e-8, err_msg="not estimable")
    variance = np.sum((y - matrix @ inverse @ y) ** 2) / (len(y) - np.linalg.matrix_rank(matrix))
    effect, spread = weights @ inverse @ y, variance * weights @ inverse @ inverse.T @ weights.T
    if contrast.is_f:
        return effect, effect @ np.linalg.pinv(spread) @ effect / np.linalg.matrix_rank(weights)
    return effect[0], effect[0] / np.sqrt(spread[0, 0])


def from_formula(formula, contrasts, table=TABLE, **options):
    return build_design([""] * len(table), table, contrasts, formula=formula, **options)


def test_no_design_is_the_one_sample_test():
    design = build_design(NAMELESS, None, None)
    assert design.columns == ("mean",) and design.blocks is None and not design.warnings
    assert fit(design)[1] == pytest.approx(stats.ttest_1samp(Y, 0).statistic)


def test_plain_designs_load_neither_pandas_nor_formulaic():
    script = (
        "import sys; from napari_medgpu.stats.designs.design import build_design;"
        "build_design([''] * 3, [[1, 0], [1, 1], [1, 3]], 'EV2'); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "numpy" in loaded and not {"pandas", "formulaic"} & set(loaded)


@pytest.mark.parametrize("formula", ["group + age", "age + group", "0 + group + age", "~ 1 + `age` + C(group)"])
def test_levels_and_slopes_have_the_effects_and_t_of_statsmodels(formula):
    truth = smf.ols("y ~ group + age", TABLE.assign(y=Y)).fit()
    design = from_formula(formula, ["patients - controls", "controls < patients", "-age", "controls", "mean"])
    for index in (0, 1):
        expected = truth.params["group[T.patients]"], truth.tvalues["group[T.patients]"]
        assert fit(design, index=index) == pytest.approx(expected)
    assert fit(design, index=2) == pytest.approx((-truth.params["age"], -truth.tvalues["age"]))
    means = truth.predict({"group": ["controls", "patients"], "age": [TABLE["age"].mean()] * 2})
    assert [fit(design, index=index)[0] for index in (3, 4)] == pytest.approx([means[0], means.mean()])


def test_factors_and_interactions_are_the_type_three_f_tests():
    centred = TABLE.assign(y=Y, age=TABLE["age"] - TABLE["age"].mean())
    model = smf.ols("y ~ C(group, Sum) * C(dose, Sum) + C(site, Sum) + C(group, Sum) * age", centred).fit()
    truth = anova_lm(model, typ=3)["F"].rename(lambda term: term.replace("C(", "").replace(", Sum)", ""))
    terms = ["group", "dose", "group:dose", "site", "group:age"]
    design = from_formula("group * dose + C(site) + group * age", terms)
    assert all(contrast.is_f for contrast in design.contrasts) and not design.warnings
    assert [fit(design, index=index)[1] for index in range(5)] == pytest.approx(truth[terms].tolist())


@pytest.mark.parametrize(
    "formula", ["group * dose", "dose * group", "group:dose", "0 + group:dose", "dose + group:dose"]
)
def test_cells_and_margins_do_not_depend_on_the_coding(formula):
    cells = TABLE.assign(y=Y).groupby(["group", "dose"])["y"].mean().unstack()
    design = from_formula(formula, ["patients:high - low:controls", "(low + high) / 2 - none", "2 * dose[low]"])
    margins = cells.mean()
    expected = [
        cells.at["patients", "high"] - cells.at["controls", "low"],
        (margins["low"] + margins["high"]) / 2 - margins["none"],
        2 * margins["low"],
    ]
    assert [fit(design, index=index)[0] for index in range(3)] == pytest.approx(expected)


def test_a_groups_slope_is_its_own_regression():
    design = from_formula("group * age", ["patients:age", "age"])
    slopes = [stats.linregress(TABLE["age"][rows], Y[rows]).slope for rows in (slice(10), slice(10, N))]
    assert [fit(design, index=index)[0] for index in (0, 1)] == pytest.approx([slopes[0], np.mean(slopes)])


def test_paired_and_mixed_designs_are_tests_of_the_differences():
    table = {"subject": np.arange(N) // 2, "time": ["pre", "post"] * 12, "group": TABLE["group"]}
    change = Y[1::2] - Y[::2]
    paired = build_design(NAMELESS, table, "post - pre", formula="subject + time", blocks="subject")
    assert fit(paired)[1] == pytest.approx(stats.ttest_1samp(change, 0).statistic)
    assert paired.blocks.tolist() == table["subject"].tolist() and not paired.warnings
    contrast = "(patients:post - patients:pre) - (controls:post - controls:pre)"
    mixed = build_design(NAMELESS, table, contrast, formula="subject + group * time")
    assert fit(mixed)[1] == pytest.approx(stats.ttest_ind(change[:5], change[5:]).statistic)
    assert mixed.subjects.tolist() == table["subject"].tolist()


def test_numbers_are_left_as_they_are_where_no_mean_is_fitted():
    table = pandas.get_dummies(TABLE["group"]).assign(age=TABLE["age"])
    for formula in (None, "0 + controls + patients + age"):
        design = from_formula(formula, "patients - controls", table)
        np.testing.assert_array_equal(design.matrix, table.to_numpy(float))
        assert design.contrasts[0].weights.tolist() == [[-1, 1, 0]] and not design.warnings


def test_likely_slips_are_warned_of():
    assert "C(site)" in from_formula("site", "site").warnings[0]
    assert "Only one map is patient " in from_formula("group", "group", changed("group", "patient")).warnings[0]
    assert "s10 comes before s2" in build_design(["s1", "s10", "s2"], [1, 1, 1], None).warnings[0]
    assert not build_design(["s1", "s2", "s10", "t1"], [1] * 4, None).warnings
    assert "add a column of ones" in build_design(NAMELESS, TABLE["age"].to_numpy(), None).warnings[0]
    assert from_formula("site", "site", TABLE.astype({"site": "category"})).contrasts[0].is_f


ODD = st.text("abC1 _-+*:()[].%/>'é", min_size=1, max_size=8).map(str.strip).filter(bool)


@settings(max_examples=150)
@given(st.lists(ODD, min_size=2, max_size=2, unique=True))
def test_any_column_name_works_in_backticks(names):
    table = pandas.DataFrame({names[0]: TABLE["age"], names[1]: Y})
    design = from_formula(f"`{names[0]}` + `{names[1]}`", f"`{names[1]}`", table)
    assert fit(design)[0] == pytest.approx(1)


def test_odd_names_need_no_backticks():
    table = TABLE.rename(columns={"age": "age (y)", "site": "age", "group": "C"}).replace({"patients": "non-responder"})
    design = from_formula("C + age (y)", ["non-responder - controls", "-age (y)"], table)
    assert [contrast.weights.tolist() for contrast in design.contrasts] == [[[-1, 1, 0]], [[0, 0, -1]]]


@pytest.mark.parametrize("code", ["open('ran', 'w')", "{open('ran', 'w')}", "I(open('ran', 'w'))"])
def test_text_is_never_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for formula, contrast in ((code, "age"), ("age", code)):
        with pytest.raises(MedGPUError):
            from_formula(formula, contrast)
    from_formula(code, code, TABLE.rename(columns={"age": code}))
    assert not (tmp_path / "ran").exists()


WORDS = ["group", "age", "dose", "low", "patients", "mean", "C(", *"+-*/:()<`[;~ 012.", "1e999"]
SOUP = st.lists(st.sampled_from(WORDS), max_size=7).map(" ".join)


@settings(max_examples=400)
@given(SOUP)
def test_any_text_gives_a_finite_design_or_a_message(text):
    for formula, contrast in ((text, "mean"), ("group * dose + age", text)):
        with contextlib.suppress(MedGPUError):
            design = from_formula(formula, contrast)
            assert np.isfinite(design.contrasts[0].weights @ design.matrix.T).all()


SUMS = st.recursive(
    st.sampled_from([(f"EV{n + 1}", np.eye(3)[n]) for n in range(3)]),
    lambda parts: st.one_of(
        st.builds(lambda a, b: (f"{a[0]} + {b[0]}", a[1] + b[1]), parts, parts),
        st.builds(lambda a, b: (f"{a[0]}-({b[0]})", a[1] - b[1]), parts, parts),
        st.builds(lambda a, k: (f"{k} * ({a[0]})", k * a[1]), parts, st.sampled_from([-2, 0.5, 3])),
        st.builds(lambda a: (f"-({a[0]})/4", -a[1] / 4), parts),
    ),
    max_leaves=6,
)


@settings(max_examples=100)
@given(SUMS.filter(lambda item: item[1].any()))
def test_an_expression_has_the_weights_it_was_built_from(item):
    np.testing.assert_allclose(build_design([""] * 3, np.eye(3), item[0]).contrasts[0].weights[0], item[1])


@pytest.mark.parametrize(
    ("contrasts", "expected"),
    [
        ([1, -1], [("EV1 - EV2", [[1, -1]], False)]),
        ("0,5 -1", [("0.5*EV1 - EV2", [[0.5, -1]], False)]),
        ("[-1, 0]", [("-EV1", [[-1, 0]], False)]),
        (np.eye(2), [("EV1", [[1, 0]], False), ("EV2", [[0, 1]], False)]),
        (["EV1", "1,0"], [("EV1", [[1, 0]], False), ("EV1 (2)", [[1, 0]], False)]),
        ("EV1; 0 1", [("EV1; EV2", [[1, 0], [0, 1]], True)]),
        ({"a": [1, 0], "b": [[1, 0]]}, [("a", [[1, 0]], False), ("b", [[1, 0]], True)]),
        ({"any": ["EV1", "EV2"]}, [("any", [[1, 0], [0, 1]], True)]),
        (pandas.Series({"EV2": 1, "EV1": 0}), [("EV2", [[0, 1]], False)]),
        (pandas.DataFrame({"EV2": [1], "EV1": [0]}), [("EV2", [[0, 1]], False)]),
    ],
)
def test_the_forms_of_contrasts(contrasts, expected):
    found = build_design([""] * 2, np.eye(2), contrasts).contrasts
    assert [(item.name, item.weights.tolist(), item.is_f) for item in found] == expected


def test_fsls_own_files(data):
    folder = data("fmri/designs/fsl/fsl_con_f_multiple")
    design = build_design([""] * 104, folder / "design.mat", str(folder / "design.con"), f_tests=folder / "design.fts")
    np.testing.assert_array_equal(design.matrix, np.loadtxt(folder / "design.mat", comments="/"))
    assert [item.name for item in design.contrasts] == [
        "tone counting vs baseline",
        "tone counting probe",
        "F1",
        "F2",
        "F3",
    ]
    assert [item.weights.tolist() for item in design.contrasts[2:]] == [[[1, 0]], [[1, 0], [0, 1]], [[0, 1]]]
    groups = data("fmri/designs/fsl/fsl_group_btw/design.grp")
    assert build_design([""] * 14, None, None, blocks=groups).blocks.tolist() == [0] * 9 + [1] * 5


def test_real_covariates(data):
    path = data("fmri/group_emoreg/behaviour.txt")
    design = build_design([""] * 30, path, "X_RVLPFC", formula="X_RVLPFC")
    x, y = np.loadtxt(path, skiprows=1).T
    assert fit(design, y)[0] == pytest.approx(stats.linregress(x, y).slope)


def rows_chosen(names, **columns):
    table = pandas.DataFrame(columns).assign(row=lambda frame: range(len(frame)), one=1)
    design = build_design(names, table, "row", formula="0 + row + one")
    return design.matrix[:, 0].tolist(), " ".join(design.warnings)


@given(st.permutations(range(1, 13)), st.sampled_from(["sub-{}", "{}", "{:03}", "SUB_{:02}"]), st.integers(2, 12))
def test_rows_follow_the_ids_in_the_names(order, spelling, count):
    names = [f"sub-{n}_run-1_cope{13 - n}" for n in range(1, count + 1)]
    rows, warnings = rows_chosen(names, participant_id=[spelling.format(n) for n in order])
    assert rows == [order.index(n) for n in range(1, count + 1)] and not warnings


@pytest.mark.parametrize(
    ("names", "columns", "rows", "warning"),
    [
        (["p1b_t", "p10_t", "p1_t"], {"ID": ["P1", "p1b", "p10"]}, [1, 2, 0], ""),
        (["cope1_02", "cope1_01"], {"id": [1, 2]}, [1, 0], "taken for IDs"),
        (["cope1", "cope1"], {"id": [2, 1]}, [0, 1], "paired by order"),
        (["", ""], {"id": [2, 1]}, [0, 1], "are not in order"),
        (["", ""], {"id": [2, 10]}, [0, 1], ""),
        (["sub-2_post", "sub-2_pre", "sub-1_post"], {"id": [1, 1, 2, 2], "t": ["pre", "post"] * 2}, [3, 2, 1], ""),
        (["sub-2_run-1", "sub-2_run-2", "sub-1_run-1"], {"id": [1, 2]}, [1, 1, 0], ""),
        (["sub-1_ses-2_run-1", "sub-1_ses-1_run-2"], {"id": [1, 1], "session": [1, 2]}, [1, 0], ""),
        (["sub-2_a", "sub-1_a", "sub-2_b", "sub-1_b"], {"id": [1, 1, 2, 2]}, [2, 0, 3, 1], "paired by order"),
    ],
)
def test_other_ways_of_naming_maps(names, columns, rows, warning):
    found, warnings = rows_chosen(names, **columns)
    assert found == rows and warning in warnings and bool(warnings) == bool(warning)


@pytest.mark.parametrize(
    ("names", "ids", "message"),
    [
        (["sub-1", "sub-10"], ["sub-1", "sub-100"], "The map sub-10 has no ID"),
        (["sub-1b", "sub-2"], ["sub-1", "sub-2"], "The map sub-1b has no ID"),
        (["sub-1", "sub-2"], ["sub-101", "sub-102"], "The map sub-1 has no ID"),
        (["s1_2", "s2_1"], [1, 2], "could be 1 or 2"),
        (["sub-1_a", "sub-1_b", "sub-1_c"], [1, 1, 2], "Cannot pair the 3 maps of 1"),
        (["sub-1", "sub-2"], [1, 1, 2], "Cannot pair the 1 maps of 1"),
        (["", ""], [1, 2, 3], "3 rows, but there are 2 maps"),
    ],
)
def test_maps_and_rows_that_do_not_pair_are_refused(names, ids, message):
    with pytest.raises(MedGPUError, match=message):
        rows_chosen(names, subject=ids)


def test_a_column_of_blocks_follows_its_rows_and_a_vector_the_maps():
    names, table = ["sub-3", "sub-1", "sub-4", "sub-2"], TABLE[:4]
    for blocks, expected in (("site", [0, 1, 0, 2]), (table["site"], [0, 1, 0, 2]), ([1, 2, 3, 3], [0, 1, 2, 2])):
        design = build_design(names, table, "age", formula="age", blocks=blocks)
        assert design.blocks.tolist() == expected and bool(design.warnings) == isinstance(blocks, list)


def test_a_gap_matters_only_where_it_is_used():
    table = TABLE.set_index("participant_id")
    table.loc["sub-3", "age"] = np.nan
    from_formula("group", "group", table)
    build_design(["sub-4", "sub-1", "sub-2"], table, "age", formula="age")
    with pytest.raises(MedGPUError, match=r"Column 'age' .* row 3"):
        build_design(["sub-3", "sub-1", "sub-2"], table, "age", formula="age")


def changed(column, value):
    table = TABLE.astype({column: object})
    table.loc[4, column] = value
    return table


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"contrasts": None}, "say which contrast.*patients - controls"),
        ({"contrasts": []}, "empty"),
        ({"contrasts": "patient - controls"}, "unknown name 'patient'.*patients"),
        ({"contrasts": "-group"}, "F test"),
        ({"contrasts": "age * patients"}, "multiplies"),
        ({"contrasts": "age + 1"}, "adds a number"),
        ({"contrasts": "age > 40"}, "compares"),
        ({"contrasts": "age / 0"}, "not finite"),
        ({"contrasts": "(" * 2000}, "too deeply"),
        ({"contrasts": "group:age"}, "is zero in this design"),
        ({"contrasts": [1, -1]}, r"2 weights, but the design has 3 columns \(group\[controls\]"),
        ({"contrasts": [0, 0, 0]}, "all zeros"),
        ({"contrasts": [1, np.nan, 0]}, "nan"),
        ({"contrasts": "gone.con"}, "Cannot read gone.con"),
        ({"f_tests": [1, 1]}, "2 columns, but there are 1 t contrasts"),
        ({"f_tests": [2]}, "must be 1"),
        ({"formula": "grp"}, "unknown name 'grp'.*group"),
        ({"formula": "age ** 2"}, "power"),
        ({"formula": "age * age"}, "power"),
        ({"formula": "group age"}, "cannot be read"),
        ({"formula": "0"}, "nothing to fit"),
        ({"formula": None}, "Give a formula"),
        ({"design": changed("age", "4O")}, "row 5, has '4O'"),
        ({"design": changed("group", "n/a")}, "'group'.*row 5"),
        ({"design": changed("group", "Patients")}, "Spell them alike"),
        ({"design": TABLE.assign(age=3)}, "is 3 for every map"),
        (
            {"design": TABLE.assign(age=TABLE["group"]), "contrasts": "patients"},
            r"age\[patients\] or group\[patients\]",
        ),
        ({"design": TABLE[:0]}, "0 rows, but there are 24 maps"),
        ({"design": np.ones((N, 2))}, "needs a table"),
        ({"design": [[1, 2], [3]], "formula": None}, "no vector or matrix"),
        ({"blocks": "family"}, "neither a file nor a column.*site"),
        ({"blocks": [1, 2]}, "2 labels, but there are 24 maps"),
        ({"blocks": np.ones((N, 2))}, "Nested"),
        ({"blocks": [np.nan] * N}, "no label for map 1"),
    ],
)
def test_a_fault_gets_one_line(changes, message):
    with pytest.raises(MedGPUError, match=message) as caught:
        build_design(NAMELESS, **({"design": TABLE, "contrasts": "age", "formula": "group + age"} | changes))
    assert "\n" not in str(caught.value)
