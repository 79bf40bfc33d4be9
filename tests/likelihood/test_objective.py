"""The assembled gradient and Hessian against autodiff of the whole log-likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from numpy.testing import assert_allclose

import jaxdev as jd
from jaxdev.design.block import BlockSpec
from jaxdev.execution import Block, TracedRows
from jaxdev.likelihood.family import PredictorSpec
from jaxdev.likelihood.links import LINKS
from jaxdev.likelihood.objective import evaluate_objective, run_newton
from jaxdev.likelihood.observations import Observations, mask_observations
from jaxdev.solvers import newton


class HeteroscedasticT(jd.Family):
    """Two predictors and an auxiliary parameter, so that the Hessian has every kind of block."""

    name = "heteroscedastic_t"
    default_link = "identity"
    predictors = PredictorSpec("mean", LINKS["identity"]), PredictorSpec("scale", LINKS["log"])

    @property
    def auxiliary_parameters(self):
        return {"df": jd.positive(4.0)}

    def log_prob(self, y, eta, aux):
        return stats.t.logpdf(y, aux["df"], eta[0], jnp.exp(eta[1]))


def make_block(X, y, **options):
    return Block(Observations(X, y, **options), np.ones(len(y), bool), np.arange(len(y)))


def test_block_assembly_equals_the_autodiff_hessian(rng):
    X, (y, offset), weights = rng.normal(size=(20, 3)), rng.normal(size=(2, 20)), rng.random(20)
    weights[:3] = 0
    point, family = rng.normal(size=6) / 3, HeteroscedasticT()
    blocks = BlockSpec(0, 2, True), BlockSpec(1, 3, False)

    def compute_loss(point):
        mean, scale = point[0] + X[:, :2] @ point[1:3] + offset, jnp.exp(X[:, 1:] @ point[3:5])
        return -weights @ stats.t.logpdf(y, jnp.exp(point[5]), mean, scale)

    @jax.jit
    def evaluate_both(point):
        block = make_block(X, y, weights=weights, offset=offset)
        obs = mask_observations(block, family, intercept=True, blocks=blocks)
        actual = evaluate_objective(obs, point, False, family, 1.0, is_exact=True)[:3]
        return actual, (*jax.value_and_grad(compute_loss)(point), jax.hessian(compute_loss)(point))

    for actual, expected in zip(*evaluate_both(point), strict=True):
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-11)


def test_a_quadratic_penalty_gives_the_ridge_estimate(rng):
    X, y, family = rng.normal(size=(20, 3)), rng.normal(size=20), jd.Gaussian()

    def evaluate_ridge(point, _):
        return newton.Evaluation(2 * point @ point, 4 * point, 4 * jnp.eye(3), 0.0)

    @jax.jit
    def solve(X, y):
        rows = TracedRows(mask_observations(make_block(X, y), family, intercept=False))
        state = newton.initialize_state(jnp.zeros(3), jnp.zeros(3), jnp.inf, True)
        settings = newton.make_default_settings(jnp.ones(3, bool), tol=1e-12)
        arguments = evaluate_objective, state, settings, family, 20.0
        return run_newton(rows, *arguments, penalty=evaluate_ridge).point

    assert_allclose(solve(X, y), np.linalg.solve(X.T @ X + 4 * np.eye(3), X.T @ y), rtol=1e-10)
