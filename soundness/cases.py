"""The families and links under test, each with its reference density and its responses."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp

import jaxdev as jd
from jaxdev.likelihood.family import Family
from soundness import densities, responses
from soundness.arithmetic import Array

MAX_RATE = 0.2


@dataclass(frozen=True)
class Case:
    """One batch of problems."""

    family: Family
    density: Callable[..., Array]
    draw: responses.Draw
    #: Whether all members have one design, which takes another path through the code.
    is_shared: bool = False
    #: Whether the fits are given a `start`.
    has_start: bool = False
    #: Whether the estimate is Firth's.
    is_firth: bool = False

    @property
    def link(self) -> str:
        return self.family.link.name

    @property
    def name(self) -> str:
        suffix = ":shared" * self.is_shared + ":warm" * self.has_start + ":firth" * self.is_firth
        return f"{self.family.name}:{self.link}{suffix}"

    @property
    def extreme_responses(self) -> tuple[float, ...]:
        """The responses that lie on an end of the range of means."""
        if self.density in (densities.binomial, densities.psychometric):
            return 0.0, 1.0
        counts = densities.poisson, densities.negative_binomial, densities.tweedie
        return (0.0,) if self.density in counts else ()

    @property
    def boundaries(self) -> dict[float, tuple[float, float]]:
        """For each mean on the domain's boundary: its predictor, and the inward sign."""
        if self.density is densities.binomial:
            return {"log": {1.0: (0.0, -1.0)}, "identity": {0.0: (0.0, 1.0), 1.0: (1.0, -1.0)}}.get(
                self.link, {}
            )
        if self.link == "inverse_squared":
            return {float("inf"): (0.0, 1.0)}
        return (
            {0.0: (0.0, 1.0)}
            if self.extreme_responses and self.link in ("identity", "sqrt")
            else {}
        )


def _compute_weibull_log_prob(y: Array, mu: Array, shape: Array) -> Array:
    z = shape * jnp.log(y / mu)
    return jnp.log(shape / y) + z - jnp.exp(z)


def _build_cases() -> list[Case]:
    rate = jd.bounded(0.02, 0.0, MAX_RATE)
    d, r = densities, responses
    table: list[tuple[Callable[..., Family], Callable[..., Array], responses.Draw, str]] = [
        (jd.Gaussian, d.gaussian, r.draw_real, "identity"),
        (jd.Gaussian, d.gaussian, r.draw_mostly_positive, "log inverse"),
        (
            jd.Binomial,
            d.binomial,
            r.draw_binomial,
            "logit probit cloglog loglog cauchit log identity",
        ),
        (jd.Poisson, d.poisson, r.draw_counts, "log identity sqrt softplus"),
        (jd.QuasiBinomial, d.binomial, r.draw_binomial, "logit"),
        (jd.QuasiPoisson, d.poisson, r.draw_counts, "log"),
        (jd.Gamma, d.gamma, r.draw_positive, "log inverse identity"),
        (jd.InverseGaussian, d.inverse_gaussian, r.draw_positive, "log inverse_squared"),
        (jd.NegativeBinomial, d.negative_binomial, r.draw_counts, "log sqrt"),
        (jd.Tweedie, d.tweedie, r.draw_amounts, "log"),
        (jd.Beta, d.beta, r.draw_proportions, "logit cloglog"),
        (jd.Laplace, d.laplace, r.draw_real, "identity"),
        (jd.StudentT, d.student_t, r.draw_real, "identity"),
        (jd.Huber, d.huber, r.draw_real, "identity"),
    ]
    cases = [
        Case(family(link=link), density, draw)
        for family, density, draw, links in table
        for link in links.split()
    ]
    common_names = ("gaussian:identity", "binomial:logit", "poisson:log")
    warm_start_names = (
        "gaussian:log", "binomial:logit", "binomial:cloglog", "binomial:log", "poisson:log",
        "poisson:identity", "gamma:inverse", "negative_binomial:log", "huber:identity",
    )  # fmt: skip
    return [
        *cases,
        *(replace(case, is_shared=True) for case in cases if case.name in common_names),
        *(replace(case, has_start=True) for case in cases if case.name in warm_start_names),
        *(replace(case, is_firth=True) for case in cases if case.name in common_names[1:]),
        Case(
            jd.family(_compute_weibull_log_prob, aux={"shape": jd.positive(1.0)}),
            d.weibull,
            r.draw_positive,
        ),
        Case(jd.Psychometric("logistic", 0.5, rate), d.psychometric, r.draw_psychometric),
        Case(jd.Psychometric("normal", rate, rate), d.psychometric, r.draw_psychometric),
    ]


CASES = {case.name: case for case in _build_cases()}
