import shutil

import numpy as np
import pytest
from awkward import KINDS, awkward_margins
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from project import TEST_DATA
from reference import plain_klom, plain_margins

from easydub_store import StoreError, StoreWarning, klom, margins_from_logits
from easydub_store.metrics.klom import KERNELS, VARIANTS, score_samples

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")


@needs_compiler
def test_the_c_kernel_is_built_where_there_is_a_compiler():
    assert "baseline" in KERNELS


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_golden_case_is_matched(kernel, variant):
    golden = np.load(TEST_DATA / "klom_golden.npz")
    cases = {name.split(".")[0] for name in golden}
    assert len(cases) == 14
    for case in cases:
        expected = golden[f"{case}.{variant}"]
        scores = score_samples(golden[f"{case}.unlearned"], golden[f"{case}.oracle"], variant, kernel=kernel)
        np.testing.assert_allclose(scores.klom, np.nan_to_num(expected), rtol=0, atol=1e-9, err_msg=case)
        assert scores.flagged[np.isnan(expected)].all()


@st.composite
def ensembles(draw):
    values = draw(
        st.sampled_from(
            [
                st.floats(width=32, allow_nan=False),
                st.floats(-120, 120, width=32),
                st.integers(-10, 10),
                st.integers(0, 30).map(lambda ulps: 7 + ulps * 2.0**-21),
                st.integers(0, 40).map(lambda ulps: ulps * 2.0**-149),
            ]
        )
    )
    n_samples = draw(st.integers(1, 70))
    return [draw(arrays(np.float32, (draw(st.integers(1, 12)), n_samples), elements=values)) for _ in range(2)]


@settings(max_examples=20)
@given(ensembles(), st.sampled_from(VARIANTS))
def test_kernels_agree_with_each_other_and_with_the_definition(sides, variant):
    results = [score_samples(*sides, variant, kernel=kernel) for kernel in KERNELS]
    np.testing.assert_allclose(results[0].klom, plain_klom(*sides, variant), rtol=0, atol=1e-9)
    for other in results[1:]:
        np.testing.assert_allclose(other.klom, results[0].klom, rtol=0, atol=1e-12)
        np.testing.assert_array_equal(other.flagged, results[0].flagged)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n_models", "n_oracles"), [(1, 1), (15, 9), (16, 41), (260, 100)])
def test_every_c_kernel_finds_the_bins_that_comparing_with_each_edge_does(kind, n_models, n_oracles):
    pool = awkward_margins(kind, n_models, n_models + n_oracles, 1003)
    for variant in VARIANTS:
        *in_c, twin = (score_samples(pool[:n_models], pool[n_models:], variant, kernel=kernel) for kernel in KERNELS)
        for scores in in_c:
            np.testing.assert_array_equal(scores.klom, in_c[0].klom)
            np.testing.assert_allclose(scores.klom, twin.klom, rtol=0, atol=1e-12)
            np.testing.assert_array_equal(scores.flagged, twin.flagged)


@pytest.mark.parametrize("kernel", KERNELS)
def test_row_indices_and_odd_layouts_select_the_same_values(kernel):
    pool = np.random.default_rng(0).standard_normal((300, 90), np.float32)
    a, b = np.array([5, 1, 1, 299]), np.arange(10, 290)
    expected = plain_klom(pool[a], pool[b])
    by_rows = score_samples(pool, pool, "easydub", unlearned_rows=a, oracle_rows=b, kernel=kernel)
    strided = score_samples(np.asfortranarray(pool[a]), pool[b][::-1], "easydub", kernel=kernel)
    np.testing.assert_allclose([by_rows.klom, strided.klom], [expected, expected], atol=1e-12)


def test_the_worked_case():
    u, o = np.array([[0, 0, 1, 4]]).T, np.array([[0, 1, 1, 2]]).T
    assert klom(unlearned=u, oracle=o) == pytest.approx([0.5187311326384293], abs=1e-12)
    assert klom(unlearned=o, oracle=u) == pytest.approx([2.489183016763735], abs=1e-12)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("side", [0, 1])
def test_nan_is_refused_with_its_place(kernel, side):
    sides = np.zeros((2, 4, 40), np.float32)
    sides[side, 2, 37] = np.nan
    with pytest.raises(StoreError, match=rf"{['unlearned', 'oracle'][side]} is NaN at .* \(2, 37\)"):
        score_samples(*sides, "easydub", kernel=kernel)


@pytest.mark.parametrize("value", [50, 100, -100, np.inf])
def test_a_degenerate_ensemble_keeps_the_published_value_and_warns(value):
    oracle = np.random.default_rng(0).standard_normal((20, 3))
    unlearned = np.full((20, 3), value)
    with pytest.warns(StoreWarning, match="Flagged 3 samples"):
        np.testing.assert_allclose(klom(unlearned=unlearned, oracle=oracle), plain_klom(unlearned, oracle))


@pytest.mark.parametrize(
    ("unlearned", "options", "message"),
    [
        (np.zeros(5), {}, r"shape \(5,\)"),
        (np.zeros((0, 5)), {}, "at least one model"),
        (np.zeros((5, 3)), {}, "Transpose"),
        ([["a"] * 5], {}, "real numbers"),
        ([[1], [1, 2]], {}, "rectangular"),
        (np.ma.masked_equal(np.eye(5), 1), {}, "masked"),
        (np.zeros((3, 5)), {"variant": "paper"}, "easydub, bench"),
    ],
)
def test_bad_arrays_are_explained(unlearned, options, message):
    with pytest.raises(StoreError, match=message):
        klom(unlearned=unlearned, oracle=np.zeros((3, 5)), **options)


def test_margins_follow_the_definition_and_do_not_overflow():
    rng = np.random.default_rng(0)
    logits, labels = rng.standard_normal((3, 50, 7)), rng.integers(7, size=50)
    np.testing.assert_allclose(margins_from_logits(logits, labels), plain_margins(logits, labels), atol=1e-6)
    np.testing.assert_allclose(margins_from_logits([[5000, 0, 0], [0, 5000, 4000]], [0, 0]), [5000 - np.log(2), -5000])


@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        ([[1, 2]], [2], "label 2"),
        ([[1, 2]], [-1], "label -1"),
        ([[1, 2]], [0, 1], "shape"),
        ([[np.nan, 2]], [0], "NaN"),
    ],
)
def test_bad_logits_are_explained(logits, labels, message):
    with pytest.raises(StoreError, match=message):
        margins_from_logits(logits, labels)
