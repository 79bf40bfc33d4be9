"""Tune one penalty per column by gradient descent on validation deviance."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdev as jd

rng = np.random.default_rng(0)
true_slopes = np.append([1.5, -1.0, 1.0, 0.5], np.zeros(26))
X = rng.normal(size=(3, 150, 30))
y = 1.0 * (rng.logistic(size=(3, 150)) < X @ true_slopes)
training, validation, test = zip(X, y, strict=True)
model = jd.Model(*training, "binomial")


def compute_mean_deviance(coef, X, y):
    eta = coef[0] + X @ coef[1:]
    return 2 * jnp.mean(jax.nn.softplus(eta) - y * eta)


def compute_validation_deviance(log_penalties):
    # The factors are rescaled to average 1, so lambda alone sets the penalty's size.
    path = jd.lasso_path(
        model,
        lambdas=jnp.exp(log_penalties["lam"]),
        penalty_factor=jnp.exp(log_penalties["factors"]),
    )
    return compute_mean_deviance(path.coef[0], *validation), path.coef[0]


optimizer = optax.adam(0.05)


@jax.jit
def take_step(log_penalties, state):
    (deviance, coef), gradient = jax.value_and_grad(compute_validation_deviance, has_aux=True)(
        log_penalties
    )
    updates, state = optimizer.update(gradient, state)
    metrics = (
        jnp.exp(log_penalties["lam"]),
        jnp.count_nonzero(coef[1:]),
        deviance,
        compute_mean_deviance(coef, *test),
    )
    return optax.apply_updates(log_penalties, updates), state, metrics


log_penalties = {"lam": np.log(0.01), "factors": np.zeros(30)}
state = optimizer.init(log_penalties)
print("step  lambda  slopes  validation  test")
for step_index in range(61):
    log_penalties, state, (lam, slopes, deviance, test_deviance) = take_step(log_penalties, state)
    if step_index % 10 == 0:
        print(f"{step_index:4}  {lam:6.4f}  {slopes:6}  {deviance:10.3f}  {test_deviance:.3f}")
