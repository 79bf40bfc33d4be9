"""Likelihood-ratio, F and Vuong tests between two models."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from jaxdev.arrays import Array, as_result, divide_safely, get_namespace, is_traced
from jaxdev.errors import require_choice, require_count
from jaxdev.inference import comparability, members, mle_fitted, pvalues, simulation
from jaxdev.inference.comparability import is_maximal, require_testable
from jaxdev.inference.constrained_refit import require_maximum_likelihood, scale_by_dispersion
from jaxdev.inference.fitted import FittedModel, Saturated
from jaxdev.inference.mle_fitted import FittedLikelihood
from jaxdev.inference.pvalues import MonteCarloTest, TestResult
from jaxdev.inference.resampling import count_bootstrap_values, map_draw_chunks, refit_draws
from jaxdev.inference.row_statistics import FittedBlock, collect_rows
from jaxdev.inference.sandwich import require_model_based
from jaxdev.likelihood.family import Family
from jaxdev.model import Model
from jaxdev.numerics import tails


def _require_likelihood_fits(small: Any, big: Any, operation: str) -> None:
    for result in (small, big):
        if isinstance(result, FittedModel):
            result.require_inference()
        require_model_based(result, operation)
        require_maximum_likelihood(result, operation)


def _require_nested_families(small: Family, big: Family) -> None:
    if not comparability.is_subfamily(small, big):
        raise ValueError(
            f"The models are not nested: one is {small!r}, the other {big!r}. Use "
            "jd.compare or jd.vuong_test."
        )


def require_nested(small: Any, big: Any, operation: str) -> Array:
    """Raise a `ValueError` unless `small` is nested in `big`. Returns the testable members."""
    _require_likelihood_fits(small, big, operation)
    is_valid = comparability.require_same_rows(small, big, is_nested=True)
    is_valid = is_valid & is_maximal(small) & is_maximal(big)
    if has_models := isinstance(small, FittedModel) and isinstance(big, FittedModel):
        _require_nested_families(small.family, big.family)
    comparability.require_more_parameters(big.n_params - small.n_params, is_valid)
    if not has_models:
        return is_valid
    return comparability.require_nested_columns(small.model, big.model, is_valid)


def _require_testable_deviance(family: Family, operation: str) -> None:
    if family.is_categorical or not family.has_deviance:
        raise ValueError(
            f"{operation} needs a deviance that measures fit, which this {family.name} model does "
            "not have. Use jd.goodness_of_fit, or jd.lr_test of two fits."
        )


def _compute_ratio(small: Any, big_loglik: Array, is_valid: Array) -> Array:
    """The likelihood-ratio statistic where it `is_valid` and `small` has its maximum; else NaN."""
    xp = get_namespace(small.loglik, big_loglik, is_valid)
    with np.errstate(invalid="ignore"):
        statistic = 2 * (big_loglik - small.loglik)
        # A larger model with a lower likelihood has stopped at a local maximum.
        is_ordered = statistic > -1e-6 - 1e-12 * abs(small.loglik)
    return xp.where(is_maximal(small) & is_valid & is_ordered, xp.maximum(statistic, 0.0), np.nan)


def _test_against_groups(small: FittedModel, big: FittedModel) -> TestResult:
    """The test of a pooled fit against separate fits of its groups."""
    _require_likelihood_fits(small, big, "The likelihood-ratio test")
    grouped, parent = comparability.split_into_groups(small, big)
    _require_nested_families(grouped.family, big.family)
    is_valid = comparability.require_same_rows(grouped, big) & is_maximal(big)
    is_valid = comparability.require_nested_columns(grouped, big.model, is_valid)
    shape = small.batch_shape
    loglik, parameter_count, invalid_count = (
        np.bincount(parent.ravel(), np.ravel(values), math.prod(shape)).reshape(shape)
        for values in (big.loglik, big.n_params, ~is_valid)
    )
    df = parameter_count.astype(int) - small.n_params
    is_valid = is_maximal(small) & (invalid_count == 0)
    comparability.require_more_parameters(df, is_valid)
    statistic = _compute_ratio(small, loglik, is_valid)
    return pvalues.make_chi2_result("likelihood ratio", statistic, df, is_valid)


def _bootstrap_ratio(
    small: FittedModel, big: FittedModel, keys: Array, draws: int
) -> MonteCarloTest:
    small, big = simulation.align_sampling_rows(small, big)
    trials = big.model.data.trials

    def compute_replicates(chunk: slice) -> Array:
        draw_model = simulation.simulate_model(small, keys, chunk)
        y = draw_model.data.y
        if (draw_model.data.trials is None) != (trials is None):
            y = draw_model.data.get_response() * (1 if trials is None else trials[..., None, :])
        refits = refit_draws(big, simulation.replace_responses(big.model, y))
        return _compute_ratio(refit_draws(small, draw_model), refits.loglik, is_maximal(refits))

    observed = _compute_ratio(small, big.loglik, is_maximal(big))
    replicates = map_draw_chunks(compute_replicates, big, keys, draws)
    return pvalues.compute_monte_carlo_test(observed, replicates)


def _run_bootstrap_test(test: TestResult, small: Any, big: Any, draws: int, key: Any) -> TestResult:
    if not (isinstance(small, FittedModel) and isinstance(big, FittedModel)):
        raise ValueError(
            "The bootstrap needs two results of jd.fit. Against the saturated model, use "
            "jd.goodness_of_fit."
        )
    simulation.require_data_distribution(small.model)
    draws = require_count("draws", draws)
    function = functools.partial(_bootstrap_ratio, draws=draws)
    keys = members.make_member_keys(key, np.shape(test.statistic))
    size = 2 * count_bootstrap_values(big, draws)
    counts = members.map_member_chunks(function, small, big, keys, values_per_member=size)
    xp = get_namespace(test, counts)
    counts = counts._replace(log_pvalue=xp.where(xp.isnan(test.statistic), np.nan, counts[0]))
    return pvalues.report_monte_carlo_test(replace(test, method="bootstrap"), counts)


def _adjust_for_estimated_aux(test: TestResult, big: FittedModel) -> TestResult:
    """Convert a likelihood ratio to F as in least squares, since `aux` acts as a dispersion."""
    xp, residual_df = get_namespace(test, big), big.reference_df
    finite_df = xp.where(xp.isinf(residual_df), 1.0, residual_df)
    scaled = finite_df * xp.expm1(xp.minimum(test.statistic / (finite_df + big.rank), 500.0))
    statistic = xp.where(xp.isinf(residual_df), test.statistic, scaled)
    return pvalues.adjust_small_sample(test, residual_df, statistic)


def _has_nonstandard_null(small: Model, big: Model) -> bool:
    """Whether the ratio's distribution is neither chi-square nor an equal mixture of two.

    So it is with two parameters on their bounds, or with slopes of one, which are then not
    identified (Davies, 1977).
    """
    count, family = comparability.count_boundary_parameters(small.family, big.family), small.family
    estimated = {*family.auxiliary_parameters, family.dispersion_name}
    estimated |= {spec.name for spec in family.predictors}
    has_slopes = any(
        spec.has_own_design and spec.name not in estimated and block.stop > block.start
        for spec, block in zip(big.family.predictors, big.layout.predictor_blocks, strict=True)
    )
    return bool(count) and (count != 1 or has_slopes)


def lr_test(
    small: Any, big: Any, *, method: str = "auto", draws: int = 1999, key: Any = 0
) -> TestResult:
    """Test a model against a larger one that contains it, by `2 * (big.loglik - small.loglik)`.

    Either may be a `Fit` or a result of `jd.mle`, and `big` may be `jd.saturated_model`.
    If `big` was fitted `by` more columns than `small`, its groups together are the larger model.
    `"auto"` refers it to chi-square, except in small negative binomial samples, where it uses F.
    With a parameter on its bound it uses a mixture of chi-squares, and the bootstrap if there are
    two such parameters or one has a formula.
    `"bootstrap"` refits both to `draws` data sets drawn from `small`.

    >>> import jaxdev as jd
    >>> data = {"x": [0.2, 0.4, 0.6, 0.8, 1.0], "k": [10, 26, 73, 94, 97]}
    >>> fit = jd.glm("k ~ x", data, "binomial", trials=100)
    >>> print(jd.lr_test(jd.null_model(fit), fit).statistic.round(2))
    300.76
    """
    require_choice("method", method, ["auto", "chi2", "bootstrap"])
    for result in (small, big):
        comparability.require_likelihood(result, "the likelihood-ratio test")
    if comparability.is_grouped_further(small, big):
        if method == "bootstrap":
            raise ValueError('Against separate fits of groups, the only method is "chi2".')
        return _test_against_groups(small, big)
    if isinstance(big, Saturated) and isinstance(small, FittedModel):
        _require_testable_deviance(small.family, "A test against the saturated model")
    is_valid = require_nested(small, big, "The likelihood-ratio test")
    statistic, df = _compute_ratio(small, big.loglik, is_valid), big.n_params - small.n_params
    test = pvalues.make_chi2_result("likelihood ratio", statistic, df, is_valid)
    if isinstance(big, Saturated) and big.family.aux_count and not big.family.takes_trials:
        # The estimated dispersion scales this statistic to about its df, whatever the fit.
        return replace(test, log_pvalue=as_result(test.log_pvalue * np.nan), method="none")
    if method == "bootstrap":
        return _run_bootstrap_test(test, small, big, draws, key)
    if not (isinstance(small, FittedModel) and isinstance(big, FittedModel)):
        return test
    if _has_nonstandard_null(small.model, big.model):
        return test if method == "chi2" else _run_bootstrap_test(test, small, big, draws, key)
    if comparability.count_boundary_parameters(small.family, big.family):
        # The extra parameter is on its bound with probability 1/2 (Self and Liang, 1987).
        xp = get_namespace(test)
        on_bound = xp.where(test.df > 1, tails.log_chi2_tail(test.statistic, test.df - 1), -np.inf)
        with np.errstate(invalid="ignore"):
            mixture = xp.logaddexp(on_bound, test.log_pvalue) - np.log(2)
        log_pvalue = xp.where(test.statistic < 1e-6, 0.0, mixture)
        return replace(test, log_pvalue=as_result(log_pvalue), method="chi2 mixture")
    needs_adjustment = method == "auto" and big.family.small_sample_df
    return _adjust_for_estimated_aux(test, big) if needs_adjustment else test


def f_test(small: FittedModel, big: FittedModel) -> TestResult:
    """Test nested models by `((D0 - D1) / (p1 - p0)) / big.dispersion`, as R's `anova` does.

    Where the dispersion is fixed, the second df is infinite, which gives the chi-square test.
    """
    small, big = (comparability.require_fit(fit) for fit in (small, big))
    is_valid = require_nested(small, big, "The F test")
    has_deviances = small.family.has_deviance and big.family.has_deviance
    if not has_deviances or (big.family.aux_count and not big.family.has_dispersion):
        raise ValueError(
            f"The deviances of {big.family!r} are on different scales in the two fits. Use "
            "jd.lr_test."
        )
    xp, df = get_namespace(small, big), big.rank - small.rank
    change = scale_by_dispersion(xp.maximum(small.deviance - big.deviance, 0.0), big)
    return pvalues.make_f_result("F", divide_safely(change, df), (df, big.reference_df), is_valid)


def _compute_row_logliks(fitted: FittedBlock, dispersion: Array) -> tuple[Array, Array]:
    return fitted.compute_logliks(dispersion), fitted.obs.mask(fitted.obs.frequency)


def _compute_vuong_statistic(a: FittedModel, b: FittedModel) -> Array:
    (first, counts), (second, _) = (
        collect_rows(fit, _compute_row_logliks, fit.estimate.ml_dispersion)
        for fit in map(members.replace_model, (a, b), members.align_rows(a.model, b.model))
    )
    return _standardize_ratios(first, second, counts)


def _collect_paired_logliks(result: FittedModel | FittedLikelihood) -> Array:
    """The log-likelihoods of rows that can be paired with those of `jd.mle` by position."""
    if isinstance(result, FittedLikelihood):
        mle_fitted.require_row_values(result, "Vuong's test")
        if result.inputs.frequency is not None:
            raise ValueError("Vuong's test does not take the bootstrap refits of jd.mle.")
        return mle_fitted.collect_row_logliks(result)
    if result.model.segments is not None or result.model.data.frequency is not None:
        raise ValueError("Against jd.mle, Vuong's test needs a fit without `by` or `frequency`.")
    fit = members.replace_model(result, *members.align_rows(result.model))
    logliks, counts = collect_rows(fit, _compute_row_logliks, fit.estimate.ml_dispersion)
    return get_namespace(logliks).where(counts > 0, logliks, np.nan)


def _standardize_ratios(first: Array, second: Array, counts: Array) -> Array:
    xp, n = get_namespace(first, second), counts.sum(-1)
    with np.errstate(invalid="ignore"):
        ratios = first - second
        mean = divide_safely((counts * ratios).sum(-1), n)
        std = xp.sqrt(divide_safely((counts * xp.square(ratios - mean[..., None])).sum(-1), n - 1))
    # Two parameterisations of one model differ by rounding error alone.
    return divide_safely(xp.sqrt(n) * mean, xp.where(std > 1e-8, std, 0.0))


def _exclude_nested_members(a: FittedModel, b: FittedModel, is_valid: Array) -> Array:
    """`is_valid` without the members in which one model contains the other; not all may."""
    if is_traced(a, b) or not comparability.is_same_family(a.family, b.family):
        return is_valid
    is_nested = np.False_
    for big, small in ((a, b), (b, a)):
        may_be_nested = np.any(big.n_params >= small.n_params) and not np.all(is_nested)
        if may_be_nested and comparability.is_subfamily(small.family, big.family):
            is_nested = is_nested | comparability.has_nested_columns(small.model, big.model)
    if np.any(is_valid) and not np.any(is_valid & ~is_nested):
        raise ValueError(
            "The models are nested, and then Vuong's statistic is not normal. Use jd.lr_test."
        )
    return is_valid & ~is_nested


def vuong_test(a: FittedModel | FittedLikelihood, b: FittedModel | FittedLikelihood) -> TestResult:
    """Vuong's two-sided test of models that are not nested. A positive statistic favours `a`.

    It is not corrected for the numbers of parameters. Either may be a result of `jd.mle`, with
    one value per row; nesting is then not checked.
    """
    for fit in (a, b):
        if not isinstance(fit, FittedLikelihood):
            comparability.require_likelihood(require_testable(fit), "Vuong's test")
    is_valid = comparability.require_same_rows(a, b) & is_maximal(a) & is_maximal(b)
    if isinstance(a, FittedModel) and isinstance(b, FittedModel):
        is_valid = _exclude_nested_members(a, b, is_valid)
        size = members.count_design_values(a.model, b.model)
        z = members.map_member_chunks(_compute_vuong_statistic, a, b, values_per_member=size)
    else:
        first, second = map(_collect_paired_logliks, (a, b))
        if first.shape[-1] != second.shape[-1]:
            raise ValueError(f"The models have {first.shape[-1]} and {second.shape[-1]} rows.")
        z = _standardize_ratios(first, second, np.ones(first.shape[-1]))
    test = pvalues.make_chi2_result("Vuong's z", z**2, np.ones((), int), is_valid)
    statistic = as_result(get_namespace(z, is_valid).where(is_valid, z, np.nan))
    return replace(test, statistic=statistic, method="normal")
