"""Work on a GPU. Without one, the CPU is treated as an accelerator, and so runs the same code."""

import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import jaxdev as jd
from jaxdev import arrays, configuration
from jaxdev.execution import Members, planning, transfers


@pytest.fixture(autouse=True)
def _small_accelerator(monkeypatch):
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(arrays, "HOST_PLATFORMS", ())
    monkeypatch.setattr(planning, "_GPU_CHUNK_ELEMENTS", 2**15)
    monkeypatch.setattr(planning, "_GPU_BLOCK_ELEMENTS", 2**19)
    monkeypatch.setattr(planning, "_FAST_PATH_MEMORY_FRACTION", 0)
    monkeypatch.setattr(planning, "_MAX_SMALL_JOB_COST", 0)
    monkeypatch.setattr(planning, "_MIN_DEVICE_RESULT_ELEMENTS", 1)
    monkeypatch.setattr(transfers, "_PIECE_ELEMENTS", 2**10)


@pytest.fixture
def transferred(monkeypatch):
    """The NumPy arrays that `jax.device_put` receives, and the device arrays that NumPy reads."""
    record = types.SimpleNamespace(uploads=[], downloads={})

    def count_upload(array, put=jax.device_put):
        record.uploads.append(array)
        return put(array)

    def spy_on(convert):
        def count_download(value, *args, **kwargs):
            arrays = [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, jax.Array)]
            record.downloads |= {id(array): array for array in arrays}
            return convert(value, *args, **kwargs)

        return count_download

    monkeypatch.setattr(jax, "device_put", count_upload)
    for module, name in ((np, "asarray"), (np, "array"), (np, "require"), (jax, "device_get")):
        monkeypatch.setattr(module, name, spy_on(getattr(module, name)))
    record.count_downloaded_bytes = lambda: sum(a.nbytes for a in record.downloads.values())
    return record


def fit_poisson(X, y):
    return jd.fit(jd.Model(X, y, "poisson"))


def assert_matches_statsmodels(fit, X, y):
    expected = sm.GLM(y, sm.add_constant(X), sm.families.Poisson()).fit(tol=1e-13)
    assert_allclose(fit.coef, expected.params, atol=1e-9)
    assert_allclose(fit.se, expected.bse, rtol=1e-7)


def generate_counts(rng, shape, column_count):
    X = rng.normal(size=(*shape, column_count))
    return X, rng.poisson(np.exp(X[..., 0] / 2)).astype(float)


@pytest.mark.slow
def test_a_batch_gives_the_same_results_and_reports_invalid_members(rng):
    X, Y = generate_counts(rng, (20, 30), 2)
    Y[3, 0], X[5, :, 1] = -1, X[5, :, 0]
    with pytest.warns(jd.FitWarning, match="1 with invalid data, 1 with aliased"):
        on_host, on_device = (
            jd.fit(jd.Model(convert(X), convert(Y), "poisson")) for convert in (np.array, jnp.array)
        )
    assert type(on_device.coef) is type(on_device.se) is np.ndarray
    assert_array_equal(on_device.status, on_host.status)
    for name in ("coef", "se", "aic", "fitted"):
        assert_allclose(getattr(on_device, name), getattr(on_host, name), rtol=1e-8)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_each_result_is_downloaded_when_it_is_read(convert, rng, transferred, compilations):
    X, Y = generate_counts(rng, (150, 30), 2)
    fits = fit_poisson(convert(X), convert(Y))
    # The status, the rank and the boundary flag decide whether to warn.
    assert transferred.count_downloaded_bytes() == 150 * (4 + 4 + 1)
    with compilations() as compiled:
        assert np.shares_memory(fits.coef, fits.coef)
    assert not compiled
    assert transferred.count_downloaded_bytes() == 150 * 9 + fits.coef.nbytes
    assert type(fits.se) is type(fits.pvalues) is type(fits.aic) is np.ndarray
    assert all(array.ndim < 3 for array in transferred.downloads.values())
    with compilations() as compiled:
        member, copy = fits[149], pickle.loads(pickle.dumps(fits))
        assert "150 that converged" in fits.summary()
    assert not compiled
    assert {type(leaf) for leaf in jax.tree.leaves(copy.estimate)} == {np.ndarray}
    assert_array_equal(copy.coef, fits.coef)
    assert_matches_statsmodels(member, X[149], Y[149])


@pytest.mark.slow
def test_a_bootstrap_refits_its_draws_on_the_device(rng, transferred):
    X, y = generate_counts(rng, (30,), 2)
    result = jd.bootstrap(fit_poisson(X, y), draws=150)
    assert all(30 not in array.shape for array in transferred.downloads.values())
    draw = result.fits[149]
    assert_matches_statsmodels(draw, X, draw.model.data.y)


def test_a_batch_is_uploaded_once_and_in_place(rng, transferred, monkeypatch):
    monkeypatch.setattr(jd.model.inputs, "COPY_LIMIT_BYTES", 0)
    X, Y = generate_counts(rng, (150, 30), 2)
    fit_poisson(X, Y)
    # A piece has 16 designs or 32 response vectors, and only the last of each is a padded copy.
    views = [a for a in transferred.uploads if np.shares_memory(a, X) or np.shares_memory(a, Y)]
    assert (len(transferred.uploads), len(views)) == (10 + 5, 9 + 4)
    assert sum(array.nbytes for array in transferred.uploads) == 160 * 30 * 3 * 8


def test_results_that_would_exhaust_the_device_are_collected_on_the_host(rng, monkeypatch):
    monkeypatch.setattr(planning, "_get_device_memory", lambda _: (2**16, 2**16))
    X, Y = generate_counts(rng, (150, 30), 2)
    for convert in (np.asarray, jnp.asarray):
        fits = fit_poisson(convert(X), convert(Y))
        assert {type(leaf) for leaf in jax.tree.leaves(fits.estimate)} == {np.ndarray}
        assert_matches_statsmodels(fits[149], X[149], Y[149])


def test_a_shared_design_is_uploaded_once(rng, transferred):
    X = rng.normal(size=(30, 2))
    Y = rng.poisson(np.exp(X[:, 0]), size=(2, 150, 30))
    fits = fit_poisson(X, Y)
    assert sum(array.shape == (1, 32, 2) for array in transferred.uploads) == 1
    assert_matches_statsmodels(fits[1, 149], X, Y[1, 149])


@pytest.mark.slow
def test_groups_of_different_sizes_are_uploaded(rng):
    X, y = generate_counts(rng, (900,), 2)
    group = np.repeat(np.arange(20), [20, 70] * 10)
    fits = jd.glm("y ~ a + b", {"a": X[:, 0], "b": X[:, 1], "y": y, "g": group}, "poisson", by="g")
    for k in (0, 19):
        assert_matches_statsmodels(fits[k], X[group == k], y[group == k])


def test_float32_steps_change_no_answer(rng):
    """Columns beyond float32's range, counts beyond its precision, and a limit on the steps."""
    X, Y = generate_counts(rng, (150, 30), 2)
    scales = np.ones((150, 3))
    scales[0, 1], scales[1, 2] = 1e60, 1e-60
    Y[2] = rng.poisson(1e12 * np.exp(X[2, :, 0]))
    fits = fit_poisson(X * scales[:, None, 1:], Y)
    for k in range(4):
        rescaled = types.SimpleNamespace(coef=fits.coef[k] * scales[k], se=fits.se[k] * scales[k])
        assert_matches_statsmodels(rescaled, X[k], Y[k])
    with pytest.warns(jd.FitWarning, match="did not converge"):
        assert jd.fit(fits.model, max_iter=2).iterations.max() == 2


def test_a_tall_fit_gives_the_same_results(rng, monkeypatch):
    monkeypatch.setattr(transfers, "_PIECE_ELEMENTS", 2**16)
    X, y = generate_counts(rng, (220_001,), 2)
    y[7] = np.nan
    on_host, on_device = (
        jd.fit(jd.Model(convert(X), convert(y), "poisson")) for convert in (np.array, jnp.array)
    )
    assert on_device.nobs == 220_000
    assert_allclose(on_device.coef, on_host.coef, atol=1e-9)
    for name in ("se", "loglik", "fitted"):
        assert_allclose(getattr(on_device, name), getattr(on_host, name), rtol=1e-6)


def test_invalid_data_error_names_the_row(rng):
    X, y = generate_counts(rng, (30,), 2)
    y[4] = -2
    with pytest.raises(jd.DataError, match=r"row 4 .* holds -2"):
        jd.Model(jnp.array(X), jnp.array(y), "poisson")
    with pytest.raises(jd.DataError, match="empty"):
        jd.Model(jnp.array(X), jnp.array(y * np.nan), "poisson")


def test_a_model_can_be_made_with_a_traced_parameter(rng):
    X, y = map(jnp.array, generate_counts(rng, (30,), 2))
    assert jax.eval_shape(lambda theta: jd.Model(X, y, jd.NegativeBinomial(theta)), 2.0).rank == 0


def test_the_largest_array_decides_where_a_job_runs():
    small, large = np.zeros((3, 1)), np.zeros((3, 5))
    assert planning.get_data_device(Members((large, jnp.array(small)), None, None, 0)) is None
    assert planning.get_data_device(Members(small, jnp.array(large), None, 0)) == jax.devices()[0]


@pytest.mark.slow
def test_device_rows_ignore_their_padding(rng, monkeypatch):
    """Enough rows for a subsample, whose stride also crosses into the padding."""
    X, y = generate_counts(rng, (230_001,), 17)
    monkeypatch.setattr(transfers, "_PIECE_ELEMENTS", 2**18)
    monkeypatch.setattr(planning, "fits_in_device_memory", lambda *_: False)
    streamed = jd.fit(jd.Model(X, y, "poisson"))
    fitted = streamed.fitted
    monkeypatch.setattr(planning, "fits_in_device_memory", lambda *_: True)
    resident = jd.fit(streamed.model)
    assert resident.nobs == 230_001
    assert_allclose(resident.coef, streamed.coef, atol=1e-9)
    assert_allclose(resident.se, streamed.se, rtol=1e-6)
    assert_allclose(resident.fitted, fitted, rtol=1e-8)


def test_upload_in_pieces_pads_the_array(monkeypatch):
    monkeypatch.setattr(transfers, "_PIECE_ELEMENTS", 16)
    column = np.arange(46).reshape(2, 23).T
    uploaded = transfers.upload_padded(column, 40, jax.devices()[0])
    assert (uploaded.dtype, uploaded.shape) == (float, (40, 2))
    assert_array_equal(uploaded[:23], column)


def test_only_large_jobs_and_explicit_devices_use_the_gpu(monkeypatch):
    class FakeDevice(types.SimpleNamespace):
        __hash__ = object.__hash__

    def select_device(member_count):
        return planning.select_device(
            Members(np.broadcast_to(0.0, (member_count, 200, 5)), None, None, 1)
        )

    monkeypatch.setattr(arrays, "HOST_PLATFORMS", ("cpu",))
    gpu, cpu = FakeDevice(platform="gpu"), jax.devices("cpu")[0]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(planning, "get_default_device", lambda: gpu)
    with jax.default_device(None):
        assert (select_device(10), select_device(100_000)) == (cpu, gpu)
    with jax.default_device(cpu):
        assert select_device(10) is gpu


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, "false"), ({"PREALLOCATE": "true"}, "true"), ({"MEM_FRACTION": ".5"}, None)],
)
def test_preallocation_is_disabled_unless_the_user_chose(given, expected, monkeypatch):
    environment = {f"XLA_PYTHON_CLIENT_{name}": value for name, value in given.items()}
    monkeypatch.setattr(configuration, "os", types.SimpleNamespace(environ=environment))
    configuration.disable_gpu_preallocation()
    assert environment.get("XLA_PYTHON_CLIENT_PREALLOCATE") == expected
