"""Tests of fit: the deviance where it is informative, and elsewhere a score for curvature."""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev import arrays
from jaxdev.arrays import Array, as_result, divide_safely, get_namespace, is_traced
from jaxdev.design.basis import Basis
from jaxdev.engine.status import has_maximum
from jaxdev.errors import require_choice, require_count
from jaxdev.inference import comparability, members, pvalues, resampling, simulation
from jaxdev.inference.fitted import FittedModel
from jaxdev.inference.pvalues import MonteCarloTest, TestResult
from jaxdev.inference.row_statistics import FittedBlock, sum_rows
from jaxdev.inference.sandwich import require_model_based
from jaxdev.inference.score_test import compute_score_basis, compute_score_statistic
from jaxdev.model import Model
from jaxdev.numerics import tails

# "auto" uses the chi-square while a 5% test would reject a true model at most this often.
_MAX_TEST_SIZE = 0.057
# With fewer observations for each column, the columns' squares would leave too few residual df.
_MIN_ROWS_PER_COLUMN = 5
#: A statistic, its degrees of freedom, and its test.
_BootstrapOutcome = tuple[Array, Array, MonteCarloTest]
_Bootstrap = Callable[..., _BootstrapOutcome]


def _sum_deviance_bias(fitted: FittedBlock) -> Array:
    """The deviance's bias, to first order in the reciprocals of the counts."""
    obs, family = fitted.obs, fitted.family
    variance = family.variance(fitted.eta, fitted.aux)
    bias = (1 - variance * family.takes_trials) / (6 * obs.precision * variance)
    # A weight on a count of successes scales its deviance, which is then not chi-square.
    bias = bias if "trials" not in obs.columns else jnp.where(obs.prior_weight == 1, bias, jnp.inf)
    return obs.mask(obs.frequency * bias).sum()


def _is_chi2_accurate(fit: FittedModel, df: Array) -> Array:
    """The members in which a chi-square scaled by that bias still gives about the nominal size."""
    # An estimated rate is often on its bound, where it costs no degree of freedom.
    if fit.family.aux_count or not (fit.family.takes_trials or fit.family.has_poisson_variance):
        return np.False_
    inflation = 1 + divide_safely(sum_rows(fit, _sum_deviance_bias), fit.nobs)
    critical = tails.chi2_quantile(0.05, df) / inflation
    return tails.log_chi2_tail(critical, df) < np.log(_MAX_TEST_SIZE)


def _make_residual_rows(fit: FittedModel) -> FittedModel:
    """`make_sampling_rows`, but a weighted count of successes is repeated.

    It is an integer, so its residual is that of one count, and not that of a mean of several.
    """
    if fit.model.data.trials is not None and simulation.has_weights(fit.model):
        return simulation.expand_weights(fit)
    return simulation.make_sampling_rows(fit)


def _bootstrap_deviance(fit: FittedModel, keys: Array, draws: int) -> _BootstrapOutcome:
    """Compare the deviance with those of draws, conditionally on the estimate.

    On sparse data much of the deviance is a function of the estimate, which makes the plain
    bootstrap far too conservative. Regressing on the draws' scores removes that part.
    """
    xp, df = get_namespace(fit, keys), fit.nobs - fit.n_params
    fit = _make_residual_rows(fit)
    simulate_chunk = functools.partial(simulation.simulate_deviances, fit, keys)
    result_size = 4 * (len(fit.names) + 2)
    deviances, scores = resampling.map_draw_chunks(simulate_chunk, fit, keys, draws, result_size)
    # The observed data enter as draw 0.
    deviances = xp.concatenate([fit.deviance[..., None], deviances], -1)
    scores = xp.concatenate([simulation.compute_observed_scores(fit), scores], -2)
    scores = xp.concatenate([scores, xp.square(scores).sum(-1, keepdims=True)], -1)
    if scores.shape[-1] > draws / 4:
        scores = scores[..., :0]
    _, residuals, leverages = resampling.regress_on_scores(deviances, scores, ~xp.isnan(deviances))
    adjusted = residuals / xp.sqrt(xp.maximum(1 - leverages, 1e-6)) + 0 * deviances
    test = pvalues.compute_monte_carlo_test(adjusted[..., 0], adjusted[..., 1:])
    return deviances[..., 0], df, test


def _add_curvature_columns(fit: FittedModel) -> Model:
    """The model with the predictor's square and cube, and the square of every column.

    They join each predictor that uses the main design: the mean's, or those of all classes.
    """
    model, xp, layout = fit.model, get_namespace(fit), fit.model.layout
    row_mask = members.find_counted_rows(model.data)[..., None]
    weights = members.compute_frequencies(model.data)[..., None]
    weights = divide_safely(weights, weights.sum(-2, keepdims=True), 0.0)
    main, blocks = layout.predictor_blocks[0], layout.blocks
    main_count = sum(not spec.has_own_design for spec in model.family.predictors)
    coef = fit.coef[..., : main_count * main.size].reshape(*fit.batch_shape, main_count, main.size)

    def scale_columns(columns: Array) -> Array:
        return divide_safely(columns, abs(columns).max(-2, keepdims=True, initial=0.0), 0.0)

    with np.errstate(all="ignore"):
        X = xp.where(row_mask, model.data.X[..., : main.stop], 0.0)
        X = xp.where(row_mask, X - (weights * X).sum(-2, keepdims=True), 0.0)
        slopes = coef[..., int(main.has_intercept) :]
        eta = scale_columns(X @ xp.nan_to_num(slopes).mT)
        has_enough_rows = (fit.estimate.nobs >= _MIN_ROWS_PER_COLUMN * fit.rank)[..., None, None]
        has_square = has_enough_rows & ~xp.isnan(slopes[..., :1, :])
        squares = xp.where(has_square, scale_columns(X) ** 2, 0.0)
    X = xp.broadcast_to(model.data.X, (*squares.shape[:-1], model.data.X.shape[-1]))
    X = xp.concatenate([X[..., : main.stop], squares, eta**2, eta**3, X[..., main.stop :]], -1)
    count = main.stop + 2 * main_count
    blocks = tuple(
        replace(block, start=block.start + count * (k >= main_count), stop=block.stop + count)
        for k, block in enumerate(blocks)
    )
    # The index of each coefficient in the original model; -1 for a new one.
    positions = np.repeat(main.size * np.arange(1, main_count + 1), count)
    indices = np.insert(np.arange(len(fit.names)), positions, -1)
    names, included = tuple((*layout.names, "curve")[k] for k in indices), model.included_mask
    included = None if included is None else included[..., indices] | (indices < 0)
    layout = replace(layout, names=names, blocks=blocks)
    return members.replace_data(model, X=X).replace(layout=layout, included_mask=included)


def _compute_curvature_score(fit: FittedModel, extended: Model, basis: Basis) -> Array:
    """The score statistic of the extra columns of `extended` at `fit`; NaN where that failed."""
    statistic = compute_score_statistic(fit, extended, basis)
    return get_namespace(fit, statistic).where(has_maximum(fit.estimate.status), statistic, np.nan)


def _bootstrap_curvature(fit: FittedModel, keys: Array, draws: int) -> _BootstrapOutcome:
    """Compare the curvature score with those of draws, for the same extra columns."""
    fit = _make_residual_rows(fit)
    extended = _add_curvature_columns(fit)
    basis, rank = compute_score_basis(extended)
    draw_basis = arrays.append_batch_axis(basis, extended.rank)

    def compute_replicates(chunk: slice) -> Array:
        refits = resampling.refit_draws(fit, simulation.simulate_model(fit, keys, chunk))
        model = simulation.replace_responses(extended, refits.model.data.y)
        return _compute_curvature_score(refits, model, draw_basis)

    observed, df = _compute_curvature_score(fit, extended, basis), rank - fit.rank
    observed = get_namespace(observed, df).where(df > 0, observed, np.nan)
    replicates = resampling.map_draw_chunks(compute_replicates, fit, keys, draws)
    return observed, df, pvalues.compute_monte_carlo_test(observed, replicates)


def _test_curvature_analytically(fit: FittedModel) -> TestResult:
    """The curvature score against F, which is exact for least squares, or the chi-square."""

    def compute_score_and_df(fits: FittedModel) -> tuple[Array, Array]:
        fits = members.replace_model(fits, members.densify_groups(fits.model))
        extended = _add_curvature_columns(fits)
        basis, rank = compute_score_basis(extended)
        return _compute_curvature_score(fits, extended, basis), rank - fits.rank

    size = 6 * members.count_design_values(fit.model)
    score, df = members.map_member_chunks(compute_score_and_df, fit, values_per_member=size)
    if not fit.family.has_dispersion:
        return pvalues.make_chi2_result("curvature score", score, df, np.True_)
    residual_df = fit.df_resid - df
    dispersion = divide_safely(fit.df_resid - score, residual_df)
    statistic = divide_safely(divide_safely(score, df), dispersion)
    is_exact_fit = (residual_df > 0) & (score >= fit.df_resid)
    statistic = get_namespace(statistic).where(is_exact_fit, np.inf, statistic)
    return pvalues.make_f_result("curvature F", statistic, (df, residual_df), np.True_)


def _merge_bootstrap(
    test: TestResult, function: _Bootstrap, fit: FittedModel, mask: Array, keys: Array, draws: int
) -> TestResult:
    """`test`, with the outcome of the bootstrap `function` for the members in `mask`."""
    if not is_traced(mask) and not np.any(mask):
        return test
    simulation.require_data_distribution(fit.model)
    design_size = members.count_design_values(fit.model)
    size = resampling.count_bootstrap_values(fit, draws) + 6 * design_size
    if function is _bootstrap_deviance and simulation.is_faster_separately(fit, draws):
        size = sys.maxsize
    function = functools.partial(function, draws=draws)
    new = members.map_member_chunks(function, fit, keys, values_per_member=size, where=mask)
    old = (test.statistic, test.df, MonteCarloTest(test.log_pvalue, test.draws, test.failed))
    xp = get_namespace(new, mask)
    statistic, df, counts = jax.tree.map(lambda a, b: as_result(xp.where(mask, a, b)), new, old)
    return replace(test, statistic=statistic, df=df, **counts._asdict())


def _describe_choice(choice: Array, mask: Array, if_true: str, if_false: str) -> str:
    """Which of two options the members in `mask` used."""
    if is_traced(choice) or (np.any(choice & mask) and np.any(~choice & mask)):
        return f"{if_false} or {if_true}"
    return if_true if np.all(choice | ~mask) and np.any(choice) else if_false


def _require_positive_df(test: TestResult, is_valid: Array) -> TestResult:
    if np.ndim(is_valid) == 0 and not is_traced(test) and is_valid and min(np.ravel(test.df)) <= 0:
        cause = "The model is saturated"
        if test.name != "deviance":
            cause = (
                "The deviance of 0/1 data, or with an estimated dispersion, cannot test fit, and "
                "this model has no curvature left to test"
            )
        raise ValueError(f"{cause}, so there is no test of its fit.")
    return test


def goodness_of_fit(
    fit: FittedModel, *, method: str = "auto", draws: int = 1999, key: Any = 0
) -> TestResult:
    """Test whether the model fits. The result's `name` and `method` say which test ran.

    `"chi2"` is the textbook test of the deviance, which is badly wrong on sparse counts.
    `"bootstrap"` refits `draws` simulated data sets. `"auto"` takes the first only where it holds.

    The deviance says nothing of 0/1 data or classes, with an estimated dispersion, or without a
    saturated model. There the statistic is the score for adding each column's square and the
    predictor's square and cube. `"curvature"` asks for that statistic on any data.

    >>> import jaxdev as jd
    >>> data = {"x": [0.2, 0.4, 0.6, 0.8, 1.0], "k": [10, 26, 73, 94, 97]}
    >>> jd.goodness_of_fit(jd.glm("k ~ x", data, "binomial", trials=100))
    <TestResult: deviance 3.6292 on 3 df, p = 0.3044 (chi2)>
    """
    require_choice("method", method, ["auto", "chi2", "bootstrap", "curvature"])
    require_model_based(comparability.require_fit(fit), "The test of fit")
    draws = require_count("draws", draws)
    family, keys = fit.family, members.make_member_keys(key, fit.batch_shape)
    is_valid, df = has_maximum(fit.estimate.status), fit.nobs - fit.n_params
    test = pvalues.make_chi2_result("deviance", fit.deviance, df, is_valid)
    has_dispersion = family.has_dispersion or (family.aux_count > 0 and not family.takes_trials)
    has_no_deviance = family.is_categorical or not family.has_deviance
    if method == "chi2":
        if has_dispersion or has_no_deviance:
            cause = "family estimates its dispersion"
            if has_no_deviance:
                cause = "model has no informative saturated counterpart"
            raise ValueError(
                f"The {family.name} {cause}, so its deviance cannot test the fit. "
                'method="auto" tests for curvature instead.'
            )
        return _require_positive_df(test, is_valid)

    use_curvature: Array = np.True_
    use_chi2: Array = np.False_
    needs_curvature = has_dispersion or has_no_deviance or method == "curvature"
    if needs_curvature or (method == "auto" and not family.can_sample):
        can_simulate = family.has_likelihood and family.can_sample and not family.is_censored
        if method != "bootstrap" and (family.is_least_squares or not can_simulate):
            return _require_positive_df(_test_curvature_analytically(fit), is_valid)
    else:
        use_curvature = has_binary_response(fit)
    if is_traced(use_curvature) or np.any(use_curvature):
        mask = is_valid & use_curvature
        test = _merge_bootstrap(test, _bootstrap_curvature, fit, mask, keys, draws)
    if is_traced(use_curvature) or not np.all(use_curvature):
        if method == "auto":
            use_chi2 = _is_chi2_accurate(fit, df) & ~use_curvature
        mask = is_valid & ~use_curvature & ~use_chi2 & (df > 0)
        test = _merge_bootstrap(test, _bootstrap_deviance, fit, mask, keys, draws)
    mask = np.True_ if is_traced(is_valid) else is_valid
    name = _describe_choice(use_curvature, mask, "curvature score", "deviance")
    test = replace(test, name=name, method=_describe_choice(~use_chi2, mask, "bootstrap", "chi2"))
    counts = MonteCarloTest(test.log_pvalue, test.draws, test.failed)
    return _require_positive_df(pvalues.report_monte_carlo_test(test, counts), is_valid)


def _count_nonbinary_rows(fitted: FittedBlock) -> Array:
    obs = fitted.obs
    if not fitted.family.takes_trials:
        return obs.mask((obs.y != 0) & (obs.y != 1)).sum()
    return obs.mask(obs.columns.get("trials", obs.prior_weight) != 1).sum()


def has_binary_response(fit: FittedModel) -> Array:
    """The members whose every row is one trial, so that the deviance follows from the estimate."""
    family, data = fit.family, fit.model.data
    if family.takes_trials:
        trials = data.weights if data.trials is None else data.trials
        if trials is None or not (is_traced(trials) or np.any(np.asarray(trials) == 1)):
            return np.bool_(trials is None)
    elif not family.has_direct_log_prob:
        return np.False_
    # A custom density does not declare its support, so the responses decide.
    return sum_rows(fit, _count_nonbinary_rows) == 0
