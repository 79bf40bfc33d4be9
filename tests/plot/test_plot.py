"""What the plots draw, read back from their artists."""

import io

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from matplotlib import rc_context
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.linear_model import lasso_path

import jaxdev as jd
from jaxdev import plot

X, K = np.array([0.2, 0.4, 0.6, 0.8, 1.0]), np.array([10, 26, 73, 94, 97])


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture
def detection():
    return jd.glm("k ~ x", {"x": X, "k": K}, "binomial", trials=100)


@pytest.fixture
def reference():
    return sm.GLM(np.c_[K, 100 - K], sm.add_constant(X), sm.families.Binomial()).fit(tol=1e-13)


@pytest.fixture
def wards(rng):
    table = pd.DataFrame({"dose": rng.uniform(1, 3, 60), "years": rng.uniform(1, 5, 60)})
    table["ward"] = rng.choice(["east", "west"], 60)
    table["y"] = rng.poisson(table.years * table.dose).astype(float)
    table.loc[4, "y"] = np.nan
    return table


@pytest.fixture
def regression(rng):
    X = rng.normal(size=(60, 4))
    return jd.Model(X, 3 * X[:, 1] + X[:, 3] + rng.normal(size=60))


def get_line_data(ax, label):
    return next(line for line in ax.lines if line.get_label() == label).get_data()


def test_curve_draws_the_mean_band_and_data(detection, reference, ax):
    assert plot.curve(detection, level=0.9, ax=ax) is ax
    grid, mean = ax.lines[0].get_data()
    expected = reference.get_prediction(sm.add_constant(grid))
    assert_allclose(mean, expected.predicted_mean)
    outline = ax.collections[0].get_paths()[0].vertices
    assert_allclose(np.unique(outline[outline[:, 0] == 1, 1]), expected.conf_int(alpha=0.1)[-1])
    assert_allclose(ax.collections[1].get_offsets(), np.c_[X, K / 100])


def test_curve_draws_rates_for_each_level_of_a_factor(wards, ax):
    fit = jd.glm("y ~ np.log(dose) + ward + offset(np.log(years))", wards, "poisson")
    plot.curve(fit, data=wards, by="ward", ax=ax)
    complete = wards.dropna()
    reference_fit = smf.poisson("y ~ np.log(dose) + ward", complete, exposure=complete.years).fit(
        disp=0
    )
    grid, mean = get_line_data(ax, "ward = west")
    assert_allclose(
        mean, reference_fit.predict(pd.DataFrame({"dose": grid, "ward": "west"}), exposure=1)
    )
    west = complete[complete.ward == "west"]
    assert_allclose(ax.collections[3].get_offsets(), np.c_[west.dose, west.y / west.years])
    with pytest.raises(ValueError, match="`data=`"):
        plot.curve(fit, ax=ax)
    with pytest.raises(jd.DataError, match="same order"):
        plot.curve(fit, data=wards[::-1], ax=ax)


def test_curve_against_a_factor_goes_through_its_means(wards, ax):
    plot.curve(jd.glm("y ~ ward", wards, "poisson"), data=wards, ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), wards.groupby("ward").y.mean())
    assert [label.get_text() for label in ax.get_xticklabels()] == ["east", "west"]


def test_groups_get_a_curve_each(wards, ax):
    plot.curve(jd.glm("y ~ dose", wards, by="ward"), ax=ax)
    east = wards.dropna().query("ward == 'east'")
    grid, mean = get_line_data(ax, "ward = east")
    assert_allclose(mean, np.polyval(np.polyfit(east.dose, east.y, 1), grid))


def test_psychometric_pools_trials_and_marks_the_threshold(reference, ax):
    split_trials = {"x": np.tile(X, 2), "k": np.r_[K // 3, K - K // 3], "n": np.repeat([33, 67], 5)}
    plot.psychometric(
        jd.glm("k ~ x", split_trials, "binomial", trials="n"), 0.75, method="delta", ax=ax
    )
    (a, b), marker = reference.params, ax.lines[-1].get_xydata()[0]
    assert_allclose(ax.collections[1].get_offsets(), np.c_[X, K / 100])
    assert_allclose(marker, [(np.log(3) - a) / b, 0.75])
    gradient = np.array([1, marker[0]]) / b
    se = np.sqrt(gradient @ reference.cov_params() @ gradient)
    assert_allclose(
        ax.collections[2].get_segments()[0][:, 0], stats.norm.interval(0.95, marker[0], se)
    )


def test_a_weibull_is_drawn_against_the_stimulus_on_a_log_axis(ax):
    fit = jd.psychometric(X, K, 100, sigmoid="weibull")
    (grid, mean), (a, b) = plot.psychometric(fit, level=None, ax=ax).lines[0].get_data(), fit.coef
    assert ax.get_xscale() == "log"
    assert_allclose(grid[[0, -1]], [0.2, 1])
    assert_allclose(mean, stats.weibull_min.cdf(grid, b, scale=np.exp(-a / b)))
    median = stats.weibull_min.median(b, scale=np.exp(-a / b))
    assert_allclose(ax.lines[-1].get_xydata(), [[median, 0.5]])
    assert f">{median:.5g}<" in fit._repr_html_()


def test_residuals_leave_out_absent_rows(ax):
    data = {"x": [*X, 9], "k": [*K, 0], "n": [100] * 5 + [0]}
    fit = jd.glm("k ~ x", data, "binomial", trials="n")
    plot.residuals(fit, "x", kind="response", ax=ax)
    assert_allclose(ax.collections[0].get_offsets(), np.c_[X, K / 100 - fit.fitted[:5]])


def test_qq_draws_sorted_residuals_against_normal_quantiles(detection, reference, ax):
    plot.qq(detection, kind="deviance", ax=ax)
    expected = np.c_[stats.norm.ppf([0.1, 0.3, 0.5, 0.7, 0.9]), np.sort(reference.resid_deviance)]
    assert_allclose(ax.collections[1].get_offsets(), expected)


def test_influence_labels_rows_by_their_table_index(wards, ax):
    plot.influence(jd.glm("y ~ dose", wards), ax=ax)
    reference_fit = smf.ols("y ~ dose", wards).fit().get_influence()
    expected = np.c_[reference_fit.hat_matrix_diag, reference_fit.resid_studentized_internal]
    assert_allclose(ax.collections[0].get_offsets(), expected)
    most_influential = wards.dropna().index[np.argsort(-reference_fit.cooks_distance[0])[:3]]
    assert [int(text.get_text()) for text in ax.texts] == list(most_influential)


def test_deviance_draws_the_bootstrap_and_chi_square_distributions(detection, ax):
    plot.deviance(detection, ax=ax)
    grid, density = get_line_data(ax, "chi-square, 3 df")
    assert_allclose(density, stats.chi2.pdf(grid, 3))
    assert_allclose(get_line_data(ax, "observed, 3.629")[0], 3.6292, atol=5e-5)
    mean = sum(bar.get_center()[0] * bar.get_width() * bar.get_height() for bar in ax.patches)
    assert 2.9 < mean < 3.5


def test_coefficients_draws_estimates_and_intervals(detection, reference, ax):
    plot.coefficients({"a": detection}, ["x", "Intercept"], method="wald", ax=ax)
    assert_allclose(get_line_data(ax, "a")[0], reference.params[::-1])
    assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], reference.conf_int()[::-1])


def test_a_separated_coefficient_gets_an_arrow_and_no_estimate(ax):
    with pytest.warns(jd.FitWarning):
        fit = jd.glm("k ~ x", {"x": X, "k": 100 * (X > 0.5)}, "binomial", trials=100)
    plot.coefficients({"a": fit}, ax=ax)
    assert np.isnan(get_line_data(ax, "a")[0]).all()
    assert [artist.get_marker() for artist in ax.lines[2:] if len(artist.get_xdata())] == [">"]
    assert ax.get_title("right") == "separated"


def test_profile_matches_constrained_refits(detection, reference, ax):
    grid, statistics = get_line_data(plot.profile(detection, ax=ax), "profile")
    for slope, statistic in zip(grid[::20], statistics[::20], strict=True):
        constrained = sm.GLM(np.c_[K, 100 - K], X**0, sm.families.Binomial(), offset=slope * X)
        assert_allclose(
            statistic, constrained.fit(tol=1e-13).deviance - reference.deviance, atol=1e-7
        )


def test_lasso_path_shows_standardized_slopes_in_order_of_entry(regression, ax):
    plot.lasso_path(jd.lasso_path(regression), ax=ax)
    lambdas, slopes = get_line_data(ax, "x4")
    data = regression.data
    coef = lasso_path(stats.zscore(data.X), data.y - data.y.mean(), alphas=lambdas, tol=1e-14)[1]
    assert_allclose(slopes, coef[3], atol=1e-7)
    assert [text.get_text() for text in ax.get_legend().texts][:2] == ["x2", "x4"]


def test_lasso_cv_and_criteria_match_the_tables(regression):
    cv, (left, right) = jd.lasso_cv(regression), Figure().subplots(2)
    assert get_line_data(plot.lasso_cv(cv, ax=left), "lambda_1se")[0][0] == cv.lambda_1se
    assert_array_equal(left.lines[0].get_xydata(), np.c_[cv.lambdas, cv.mean])
    sizes, min_scores = get_line_data(plot.criteria(cv.path, ax=right), "BIC")
    assert_allclose(min_scores, cv.path.table().groupby("df").bic.min()[sizes])


@pytest.mark.parametrize("search", [jd.stepwise, jd.best_subset])
def test_criteria_draws_scores_by_number_of_terms(search, regression, ax):
    plot.criteria(search(regression, criterion="bic"), ax=ax)
    scores, data = dict(ax.lines[0].get_xydata()), regression.data
    for columns in ([1, 3], [0, 1, 2, 3]):
        reference_fit = sm.OLS(data.y, sm.add_constant(data.X[:, columns])).fit()
        assert_allclose(scores[len(columns)], reference_fit.bic + np.log(60))
    assert get_line_data(ax, "selected")[0] == [2]


def test_study_draws_means_and_monte_carlo_intervals(ax):
    result = jd.study(
        lambda key, mean, scale: mean + scale * jax.random.normal(key),
        lambda data, **_: {"value": data},
        {"scale": [1.0, 2.0], "mean": [4.0, 0.0, 2.0]},
        replicates=50,
    )
    artist = plot.study(result, ax=ax).containers[1]
    values = result.table().query("scale == 2").groupby("mean").value
    assert artist.get_label() == "scale = 2"
    assert_allclose(artist.lines[0].get_xydata(), np.c_[[0, 2, 4], values.mean()])
    lengths = np.ptp(np.array(artist.lines[2][0].get_segments())[..., 1], axis=1)
    assert_allclose(lengths, 2 * stats.norm.ppf(0.975) * values.sem())


def test_users_text_is_neither_typeset_nor_hidden(ax):
    names = {"x": "$a^$ cost", "y": "US$ or CA$"}
    fit = jd.glm("`{y}` ~ `{x}`".format(**names), {names["x"]: X, names["y"]: K})
    plot.curve(fit, ax=ax)
    plot.coefficients({"_first": fit}, ax=ax.figure.add_subplot())
    with rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(buffer := io.StringIO(), format="svg")
    for text in (*names.values(), "_first"):
        assert f"{text}</text>" in buffer.getvalue()


def test_invalid_arguments_raise_before_drawing(detection, regression, ax):
    estimate = detection.estimate
    repeated = jax.tree.map(lambda a: np.broadcast_to(a, (20, *a.shape)), estimate)
    batch = jd.Fit(jd.Model(X[:, None], [K] * 20, "binomial", trials=100), repeated)
    failed = jd.Fit(detection.model, estimate._replace(status=np.int32(jd.Status.NOT_CONVERGED)))
    for call, message in [
        (lambda: plot.curve(batch, ax=ax), "Pick a member"),
        (lambda: plot.curve(detection, "X", ax=ax), "Did you mean 'x'"),
        (lambda: plot.curve(detection.null, ax=ax), "no predictor"),
        (lambda: plot.residuals(failed, ax=ax), "did not converge"),
        (lambda: plot.lasso_path(regression, ax=ax), "takes a LassoPath or LassoCV"),
        (lambda: plot.qq(detection, kind="pearson", ax=[ax]), "one matplotlib Axes"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert not ax.has_data()


def test_a_scale_model_has_a_curve_and_residuals(regression, ax):
    design, y = regression.data[:2]
    fit = jd.fit(jd.Model(design, y, designs={"scale": design[:, :1]}))
    for name in ["psychometric", "influence", "deviance"]:
        with pytest.raises(ValueError, match=r"predictor|binomial|saturated|deviance|leverage"):
            getattr(plot, name)(fit, ax=ax)
    assert not ax.has_data()
    plot.coefficients(fit, fit.names, method="wald", ax=ax)
    assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], fit.confint(method="wald"))
    at = {"x1": 0, "x3": 0, "x4": 0}
    x, mean = plot.curve(fit, "x2", at=at, ax=Figure().subplots()).lines[0].get_data()
    assert_allclose(mean, fit.coef[0] + fit.coef[2] * x)
    points = plot.residuals(fit, "scale~x1", kind="pearson", ax=Figure().subplots()).collections[0]
    residuals = (y - fit.fitted) / np.exp(fit.coef[5] + fit.coef[6] * design[:, 0])
    assert_allclose(points.get_offsets(), np.c_[design[:, 0], residuals])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["multinomial", "ordinal"])
def test_each_class_has_a_curve_and_its_proportions(family, rng, ax):
    table = pd.DataFrame({"x": np.arange(90) % 3.0, "y": rng.choice(list("abc"), 90)})
    fit = jd.glm("y ~ x", table, family)
    plot.curve(fit, ax=ax)
    assert [line.get_label() for line in ax.lines] == ["a", "b", "c"]
    x, probability = ax.lines[2].get_data()
    assert_allclose(probability, fit.predict({"x": x})[:, 2])
    assert_allclose(
        ax.collections[-1].get_offsets()[:, 1], (table.y == "c").groupby(table.x).mean()
    )


@pytest.mark.slow
def test_a_censored_curve_marks_its_bounds(wards, ax):
    wards["event"] = wards.years < 4
    fit = jd.glm("Surv(years, event) ~ dose", wards, "lognormal", formulas={"scale": "~ ward"})
    plot.curve(fit, data=wards, by="ward", ax=ax)
    expected = wards.query("ward == 'west' and not event")[["dose", "years"]]
    assert_allclose(ax.collections[-1].get_offsets(), expected)
