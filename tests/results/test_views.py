"""Results as text, as HTML and as pickles, and the messages for misspelt names."""

import math
import pickle
import subprocess
import sys
from html.parser import HTMLParser

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdev as jd
from jaxdev.families import FAMILIES

MARKUP = "<script>a & b</script>"
DETECTION = {MARKUP: [0.2, 0.4, 0.6, 0.8, 1.0], "k": [10, 26, 73, 94, 97]}


class ParsedHTML(HTMLParser):
    """The tags and the pieces of text that a browser would find."""

    def __init__(self, result):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(result._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def fit_detection():
    return jd.glm(f"k ~ `{MARKUP}`", DETECTION, "binomial", trials=100)


def make_regression(batch=()):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 4))
    return jd.Model(X, 3 * X[:, 0] + rng.normal(size=(*batch, 60)), names=[MARKUP, *"bcd"])


def draw(key, label):
    return jax.random.normal(key)


def measure(data, label):
    return {MARKUP: data}


def compute_normal_loglik(params, data):
    return -((data - params[MARKUP]) ** 2) / 2


RESULTS_WITH_NAMES = {
    "model": make_regression,
    "fit": fit_detection,
    "saturated": lambda: jd.saturated_model(fit_detection()),
    "bootstrap": lambda: jd.bootstrap(fit_detection()),
    "mle": lambda: jd.mle(compute_normal_loglik, {MARKUP: 0.0}, np.arange(3.0)),
    "selection": lambda: jd.stepwise(make_regression()),
    "solution": lambda: jd.lasso_cv(make_regression()).best(),
    "study": lambda: jd.study(draw, measure, {"label": [MARKUP]}, replicates=4),
}
RESULTS_WITHOUT_NAMES = {
    "test": lambda: jd.goodness_of_fit(fit_detection(), method="chi2"),
    "derived": lambda: jd.derived(fit_detection(), lambda coef: -coef[0] / coef[1]),
    "path": lambda: jd.lasso_path(make_regression()),
    "cv": lambda: jd.lasso_cv(make_regression()),
}


@pytest.mark.parametrize("kind", RESULTS_WITH_NAMES | RESULTS_WITHOUT_NAMES)
def test_every_result_escapes_its_html_and_survives_pickling(kind):
    result = (RESULTS_WITH_NAMES | RESULTS_WITHOUT_NAMES)[kind]()
    page, copy = ParsedHTML(result), pickle.loads(pickle.dumps(result))
    assert {"table"} <= page.tags <= {"div", "p", "b", "table", "thead", "tbody", "tr", "th", "td"}
    assert any(MARKUP in text for text in page.texts) == (kind in RESULTS_WITH_NAMES)
    assert len(repr(result)) < 160
    assert "\n" not in repr(result)
    assert (repr(copy), copy._repr_html_()) == (repr(result), result._repr_html_())
    for actual, expected in zip(jax.tree.leaves(copy), jax.tree.leaves(result), strict=True):
        assert_array_equal(actual, expected)


def test_the_view_of_a_fit_holds_the_worked_example():
    texts = ParsedHTML(fit_detection()).texts
    assert_allclose(float(texts[texts.index(MARKUP) + 1]), 8.216, atol=5e-4)
    assert texts[texts.index("Residual deviance") + 1] == "3.6292 on 3 df"


def test_a_batch_of_a_million_is_a_few_lines():
    single = fit_detection()
    repeated = jax.tree.map(lambda a: np.broadcast_to(a, (10**6, *a.shape)), single.estimate)
    y = np.broadcast_to(DETECTION["k"], (10**6, 5))
    fits = jd.Fit(jd.Model(single.model.data.X, y, "binomial", trials=100), repeated)
    assert "1,000,000 converged" in repr(fits)
    assert len(fits.summary().splitlines()) < 12
    for result in (fits, fits.model, jd.saturated_model(fits)):
        assert len(result._repr_html_()) < 2000
    assert len(repr(jd.NegativeBinomial(np.arange(1.0, 500)))) < 60


def test_a_batch_of_searches_shows_how_often_each_term_was_chosen():
    selections = jd.stepwise(make_regression((8,)))
    texts, fraction = (
        ParsedHTML(selections).texts,
        np.mean(["b" in single.terms for single in selections]),
    )
    assert float(texts[texts.index("b") + 1]) == fraction
    assert texts[texts.index(MARKUP) + 1] == "1"


def test_a_long_table_is_truncated():
    texts = ParsedHTML(jd.Model(np.eye(500), np.ones(500))).texts
    assert "The first 30 of 500 rows are shown." in texts
    assert "x31" not in texts


def test_a_traced_result_has_no_view():
    views = []
    jax.eval_shape(lambda model: views.append(model._repr_html_()), make_regression())
    assert views == [None]


@pytest.mark.parametrize("name", FAMILIES)
def test_families_survive_pickling(name):
    assert pickle.loads(pickle.dumps(FAMILIES[name]())) == FAMILIES[name]()


def test_a_pickled_formula_keeps_its_modules_and_centres():
    data = {"x": [0.2, 0.4, 0.6, 0.8, 1.0], "k": DETECTION["k"]}
    scope = {"numpy": np, "math": math}
    fit = jd.glm("k ~ center(numpy.log(math.pi * x))", data, "binomial", trials=100, scope=scope)
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict({"x": [0.4]}), fit.fitted[1:2])


@pytest.mark.parametrize(
    ("call", "suggestion"),
    [
        (lambda: jd.glm("k ~ 1", DETECTION, "poison"), "poisson"),
        (lambda: jd.glm("k ~ 1", DETECTION, "normal"), "gaussian"),
        (lambda: jd.glm("k ~ 1", DETECTION, "negbin"), "negative_binomial"),
        (lambda: jd.Binomial(link="probt"), "probit"),
        (lambda: jd.glm("K ~ 1", DETECTION), "k"),
        (lambda: jd.glm("k ~ 1", DETECTION, by="kk"), "k"),
    ],
)
def test_a_misspelt_name_suggests_the_nearest(call, suggestion):
    with pytest.raises(ValueError, match=f"Did you mean '{suggestion}'"):
        call()


def test_extras_load_only_when_imported_and_say_how_to_install_them():
    script = """
import importlib, sys, jaxdev
print(sorted({"matplotlib", "sklearn"} & set(sys.modules)))
sys.modules.update(matplotlib=None, sklearn=None)
for extra in ("plot", "sklearn"):
    try:
        importlib.import_module("jaxdev." + extra)
    except ModuleNotFoundError as error:
        print(str(error).partition(": ")[2])
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines == ["[]", 'pip install "jaxdev[plot]"', 'pip install "jaxdev[sklearn]"']
