"""Newton's method with a linear solver that never forms the Hessian."""

import jax
import jax.numpy as jnp
import statsmodels.api as sm
from jax.scipy.sparse.linalg import cg
from numpy.testing import assert_allclose

from jaxdev.solvers import newton


def solve_by_conjugate_gradients(hessian, vector, free):
    X, weights = hessian
    direction, _ = cg(lambda v: X.T @ (weights * (X @ v)), vector, tol=1e-12)
    return newton.LinearSolution(direction, jnp.ones(()), weights @ X**2)


def test_conjugate_gradients_find_the_poisson_estimate(rng):
    X, y = sm.add_constant(rng.normal(size=(40, 2))), rng.poisson(30.0, 40)
    settings = newton.make_default_settings(jnp.ones(3, bool), tol=1e-10)
    settings = settings._replace(linear_solver=jax.tree_util.Partial(solve_by_conjugate_gradients))

    def take_step(state):
        eta = X @ state.trial
        mean = jnp.exp(eta)
        evaluation = newton.Evaluation((mean - y * eta).sum(), (mean - y) @ X, (X, mean), 0.0)
        return newton.advance_state(state, evaluation, settings)

    start = newton.initialize_state(jnp.zeros(3), jnp.zeros(3), jnp.inf, True)
    state = jax.lax.while_loop(newton.is_running, take_step, start)
    assert state.outcome == newton.Outcome.OPTIMAL
    assert_allclose(state.point, sm.GLM(y, X, sm.families.Poisson()).fit(tol=1e-13).params)
