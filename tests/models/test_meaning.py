"""The model is the one that the user meant, and its slopes are true."""

import pickle
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit, least_squares

import fisheral as fal
from fisheral.sources.fits.objective import Objective
from tests.support.models import LINE, line

DOSE = np.repeat([0, 0.01, 0.1, 0.3, 1, 3, 10, 100], 3)
CURVE = {"half": 1.2, "hill": 0.7, "top": 100.0}
SHORT = fal.Nuts(300, 150, 2)

HILL_CURVES = {
    "power": lambda p, x: p["top"] / (1 + (x / p["half"]) ** p["hill"]),
    "inverse": lambda p, x: p["top"] - p["top"] / (1 + (p["half"] / x) ** p["hill"]),
    "logistic": lambda p, x: p["top"] * jax.nn.sigmoid(p["hill"] * jnp.log(p["half"] / x)),
    "decades": lambda p, x: p["top"] / (1 + 10 ** (p["hill"] * (jnp.log10(x / p["half"])))),
    "guarded": lambda p, x: jnp.where(
        x > 0, p["top"] / (1 + jnp.exp(p["hill"] * (jnp.log(x) - jnp.log(p["half"])))), p["top"]
    ),
}


@pytest.fixture(scope="module")
def plate():
    def curve(x, *values):
        return HILL_CURVES["power"](dict(zip(CURVE, values, strict=True)), x)

    y = curve(DOSE, *CURVE.values()) + np.random.default_rng(0).normal(0, 3, len(DOSE))
    estimates, covariance = curve_fit(curve, DOSE, y, [1, 1, 90], xtol=1e-14, ftol=1e-14)
    return y, estimates, np.sqrt(np.diag(covariance))


@pytest.mark.parametrize("spelling", HILL_CURVES)
def test_zero_dose_controls_work_in_any_spelling(spelling, plate):
    fit = fal.fit(HILL_CURVES[spelling], {"half": 1.0, "hill": 1.0, "top": 90.0}, DOSE, plate[0])
    assert_allclose([list(fit.params.values()), list(fit.stderr.values())], plate[1:], rtol=1e-5)
    assert_allclose(fit.factors([0.0]).ravel(), [0, 0, 1], atol=1e-9)
    assert DOSE[fal.select(fit, DOSE, 1, "top").indices] == 0


def test_zero_dose_controls_work_in_the_core_in_a_posterior_and_with_x_errors(plate):
    f, (y, estimates, stderr) = HILL_CURVES["power"], plate
    with jax.enable_x64(True):
        pure, status = jax.jit(lambda y: fal.core.fit(f, CURVE, DOSE, y))(y)
        assert status == fal.core.Status.OK
        assert_allclose(list(pure.params.values()), estimates, rtol=1e-5)
    fit = fal.fit(f, CURVE, DOSE, y, x_error=1e-6 * DOSE)
    assert_allclose(list(fit.params.values()), estimates, rtol=1e-4)
    prior = {name: dist.LogNormal(np.log(value), 2.0) for name, value in CURVE.items()}
    posterior = fal.sample_posterior(f, prior, DOSE, y, sampler=SHORT)
    assert_allclose(list(posterior.stderr.values()), stderr, rtol=0.25)


def test_a_slope_that_is_truly_infinite_is_refused():
    guess = fal.assume(lambda p, x: jnp.cbrt(x - p), 1.0)
    with pytest.raises(fal.InputError, match="gradient is not finite at row 1"):
        fal.select(guess, [0.0, 1.0, 2.0], 1)


def test_a_kernel_may_take_the_norm_at_distance_zero(rng):
    def matern(distance):
        def kernel(p):
            def gram(a, b):
                r = distance((a[:, None] - b[None]) / p["length"])
                return p["size"] ** 2 * (1 + r) * jnp.exp(-r)

            return gram

        return kernel

    x = rng.uniform(0, 6, (60, 2))
    y, start = np.sin(x[:, 0]) + 0.1 * rng.normal(size=60), {"length": 1.0, "size": 1.0}
    plain, guarded = (
        fal.gaussian_process(matern(distance), x, y, params=start)
        for distance in (
            lambda gap: jnp.linalg.norm(gap, axis=-1),
            lambda gap: jnp.sqrt((gap**2).sum(axis=-1) + 1e-30),
        )
    )
    assert_allclose(list(plain.params.values()), list(guarded.params.values()), rtol=1e-3)


def lagged(p, t):
    def rate(amount, time):
        return jnp.where(time < p["at"], 0, p["b"]) - amount

    return p["a"] + odeint(rate, np.zeros(()), jnp.stack([0.0, t]))[1]


SWITCHES = {
    "step": lambda p, t: p["a"] + p["b"] * (t > p["at"]),
    "step and slope": lambda p, t: jnp.where(t > p["at"], p["a"] + p["b"] * (t - p["at"]), 0),
    "floor": lambda p, t: p["a"] + p["b"] * jnp.floor(t / p["at"]),
    "index": lambda p, t: p["a"] + p["b"] * jnp.arange(99.0)[(t * p["at"]).astype(int)],
    "lag": lagged,
}
TIMES, CHANGE = np.linspace(0.1, 10, 80), {"a": 1.0, "b": 2.0, "at": 4.03}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_parameter_behind_a_switch_is_named(name):
    with pytest.raises(fal.InputError, match=r"^at acts on f through a comparison"):
        fal.select(fal.assume(SWITCHES[name], CHANGE), TIMES, 4, "b")


def test_every_interface_refuses_a_switch_unless_it_is_frozen(rng):
    f, y = SWITCHES["step"], 1 + 2 * (TIMES > 6) + 0.1 * rng.normal(size=80)
    guess, rules = fal.assume(f, CHANGE), {"ours": fal.DOptimal()}
    for call in (
        lambda: fal.fit(f, CHANGE, TIMES, y),
        lambda: fal.fisher_scores(guess, TIMES),
        lambda: fal.simulate(f, CHANGE, lambda key, m: 9 * jax.random.uniform(key, (m,)), rules),
        lambda: fal.select(fal.assume(line, LINE), TIMES, 3, lambda p: p["a"] + jnp.round(p["b"])),
    ):
        with pytest.raises(fal.InputError, match="comparison or a rounding"):
            call()
    fit = fal.fit(f, CHANGE | {"at": 6.0}, TIMES, y, frozen="at")
    assert_allclose(fit.params["b"], y[TIMES > 6].mean() - y[TIMES <= 6].mean())


@pytest.mark.parametrize(
    "f",
    [
        lambda p, t: p["a"] + jnp.where(t > p["at"], p["b"] * (t - p["at"]), 0),
        lambda p, t: p["a"] + p["b"] * jnp.interp(t - p["at"], TIMES - 5, jnp.sin(TIMES)),
        lambda p, t: p["a"] + p["b"] * jax.nn.softplus(1e4 * (t - p["at"])),
        lambda p, t: p["a"] + p["b"] * jnp.sin(2 * jnp.pi * (300 * t / p["at"] % 1)),
        lambda p, t: p["a"] + jnp.where(p["b"] > 0, p["b"] / (t - p["at"]), 0),
    ],
    ids=["kink", "table", "steep", "wrapped phase", "pole"],
)
def test_a_switch_that_leaves_f_continuous_passes(f):
    assert np.isfinite(fal.select(fal.assume(f, CHANGE), TIMES, 6, "b").stderr)


def test_both_parts_of_a_complex_output_count(rng):
    def impedance(p, w):
        return p[0] + p[1] / (1 + 1j * w * p[2])

    w, truth = np.logspace(-1, 2, 30), np.array([10.0, 50, 0.2])
    y = impedance(truth, w) + rng.normal(size=(30, 2)) @ [1, 1j]
    exact = least_squares(lambda p: (impedance(p, w) - y).view(float), truth, "3-point", xtol=1e-14)
    fit = fal.fit(impedance, truth, w, y, likelihood=fal.Gaussian(1.0))
    assert_allclose(fit.params, exact.x, rtol=1e-6)
    assert_allclose(fit.covariance, np.linalg.inv(exact.jac.T @ exact.jac), rtol=1e-5)
    assert_allclose(fit.predict(w) + fit.residuals, y)
    with jax.enable_x64(True):
        pure = fal.core.fit(impedance, truth, w, y, likelihood=fal.Gaussian(1.0))[0]
    assert_allclose(pure.params, exact.x, rtol=1e-6)
    for call, cause in [
        (lambda: fal.assume(impedance, truth * 1j), "must be real"),
        (lambda: fal.select(fit, w, 2, lambda p: impedance(p, 1.0)), "target is complex"),
        (lambda: fal.select(fal.assume(impedance, truth, fal.Poisson()), w, 2), "complex"),
        (lambda: fal.gaussian_process(lambda a, b: 1j * jnp.outer(a, b), w, w, 1.0), "complex"),
    ]:
        with pytest.raises(fal.InputError, match=cause):
            call()


def test_a_joint_prior_keeps_its_own_order():
    def f(p, x):
        return p["w"] * x + p["om"] + p["c"]

    covariance = np.array([[0.04, 0.001], [0.001, 0.0001]])
    with jax.enable_x64(True):
        joint = dist.MultivariateNormal(np.array([-1.0, 0.3]), covariance)
    prior, start = {("w", "om"): joint, "c": dist.Normal(5, 1)}, {"w": 0.0, "om": 0.0, "c": 0.0}
    noise, x = fal.Gaussian(1e6), np.arange(3.0)
    fit = fal.fit(f, start, x, x, likelihood=noise, prior=prior)
    assert_allclose(fit.covariance[:0:-1, :0:-1], covariance, rtol=1e-6)
    for source in (
        fit,
        fal.sample_posterior(f, prior, likelihood=noise),
        fal.sample_posterior(f, prior, x, x, noise, start=start, sampler=SHORT),
    ):
        assert_allclose([source.params[k] for k in ("w", "om", "c")], [-1, 0.3, 5], rtol=0.05)
        assert_allclose(fal.select(source, x, 1, ["w", "om"]).stderr, [0.2, 0.01], rtol=0.15)
    with pytest.raises(fal.InputError, match="tuple of their names"):
        fal.assume(line, LINE, prior=joint)
    nested = fal.assume(lambda p, x: p["k"]["w"], {"k": {"w": 1.0}}, prior={("k", "w"): prior["c"]})
    assert nested.stderr["k"]["w"] == 1


SITES = pd.DataFrame({"x": np.linspace(0, 1, 12), "site": ["east", "west"] * 6})


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (lambda p, r: p["b"] * jnp.array([1.0, 10, 2])[r["site"]] * r["x"], {}),
        (lambda p, r: (p["b"] * jnp.array([1.0, 10, 2]))[r["site"]] * r["x"], {}),
        (lambda p, r: p["b"] * p["gain"][r["site"]] * r["x"], {"frozen": "gain"}),
        (
            lambda p, r: p["b"] * p["gain"][r["site"]] * r["x"],
            {"prior": {"gain": dist.Normal(np.array([1.0, 10, 2]), 1e-6)}},
        ),
    ],
)
def test_constants_for_more_levels_than_the_labels_have_are_refused(f, options):
    start, y = {"b": 1.0, "gain": np.array([1.0, 10, 2])}, 3 * SITES.x * np.resize([1, 2], 12)
    with pytest.raises(fal.InputError, match="unclear which code is whose"):
        fal.fit(f, start, SITES, y, 0.1, **options)
    listed = SITES.astype({"site": pd.CategoricalDtype(["east", "north", "west"])})
    assert_allclose(fal.fit(f, start, listed, y, 0.1, **options).params["b"], 3)


@pytest.mark.parametrize(
    "f",
    [
        lambda p, r: p[r["site"]],
        lambda p, r: p[0] + jnp.append(0, p[1:])[r["site"]],
        lambda p, r: p[0] + p[1] * r["site"],
    ],
    ids=["own parameters", "a reference level", "a dummy"],
)
def test_codes_that_only_pick_parameters_may_lack_a_level(f):
    y = np.resize([1.0, 4.0], 12)
    assert_allclose(fal.fit(f, np.arange(3.0), SITES, y, 0.1).predict(SITES), y)


POWER = 1


def raised(x):
    return x**POWER


def test_a_source_keeps_its_function_when_a_variable_is_rebound(monkeypatch):
    x, sources = np.linspace(1, 4, 9), []
    for factor in (1, 3):
        monkeypatch.setitem(globals(), "POWER", factor)

        def f(p, x):
            return p * factor * raised(x)  # noqa: B023

        sources.append((fal.fit(f, 1.0, x, 2 * x, 0.1), fal.assume(f, 2.0)))
    for source in sources[0]:
        assert_allclose(source.predict(x), 2 * x)
    assert_allclose(sources[1][1].predict(x), 6 * x**3)
    fit = fal.fit(line, LINE, x, 2 * x, 0.1)
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(x), 2 * x)


def test_a_change_made_in_place_is_refused():
    x, state = np.linspace(1, 4, 9), np.ones(1)

    def calls_back(p, x):
        shape = jax.ShapeDtypeStruct((), x.dtype)
        return p * jax.pure_callback(lambda x: x * state[0], shape, x, vmap_method="expand_dims")

    sources = [
        fal.fit(lambda p, x: p * x * state[0], 1.0, x, 2 * x, 0.1),
        fal.fit(calls_back, 1.0, x, 2 * x, 0.1),
        fal.gaussian_process(lambda a, b: jnp.outer(a, b) * state[0], x, 2 * x, 1e-3),
    ]
    for source in sources:
        assert_allclose(source.predict(x.astype(np.float32)), 2 * x, rtol=1e-5)
    state[0] = 2
    for source in sources:
        with pytest.raises(fal.InputError, match="changed since it was fitted"):
            fal.select(source, x, 1, error=0.1)


def test_a_callback_is_never_served_stale():
    setting = {}

    def f(p, t):
        k, shape = setting["k"], jax.ShapeDtypeStruct((), t.dtype)
        return p * jax.pure_callback(lambda t: np.sin(k * t), shape, t, vmap_method="expand_dims")

    for setting["k"] in (1.0, 0.2):
        assert_allclose(fal.assume(f, 1.0).predict(TIMES), np.sin(setting["k"] * TIMES))


def wave(p, t):
    return p[0] * jnp.sin(p[1] * t + p[2])


@pytest.mark.parametrize("frequency", [0.3, 1.5, 3.7])
@pytest.mark.parametrize("scatter", [None, 0.2])
def test_a_fit_that_explains_nothing_tries_other_starts(frequency, scatter, rng):
    t = rng.uniform(0, 30, 40)
    y = np.sin(frequency * t + 2) + 0.2 * rng.normal(size=40)
    fit = fal.fit(wave, np.array([1.0, 1, 0]), t, y, likelihood=fal.Gaussian(scatter))
    exact = least_squares(lambda p: p[0] * np.sin(p[1] * t + p[2]) - y, [1, frequency, 2])
    assert_allclose(abs(fit.params[1]), exact.x[1], rtol=1e-5)


def test_one_of_many_optima_in_noise_is_refused_and_a_lone_one_is_not(rng):
    t, y = rng.uniform(0, 30, 40), rng.normal(size=40)
    with pytest.raises(fal.ConvergenceError, match="several optima"):
        fal.fit(wave, np.array([1.0, 1, 0]), t, y)
    fit = fal.fit(lambda p, t: p[0] * jnp.exp(-p[1] * t), np.array([5.0, 0.01]), t, 5 + y)
    assert abs(fit.params[1]) < 3 * fit.stderr[1]


@pytest.mark.parametrize("constants", [[0.0, 1, 1], [1.0, 1, 1, 5]], ids=["a control", "far off"])
def test_a_constant_anywhere_among_the_missing_levels_is_noticed(constants):
    with pytest.raises(fal.InputError, match="unclear which code is whose"):
        fal.fit(lambda p, r: p[0] + p[1] * jnp.array(constants)[r["site"]], [1, 1], SITES, "x")


def test_a_jump_is_found_on_julian_dates():
    def flare(p, t):
        return jnp.where(t > p["at"], p["b"] * jnp.exp(-(((t - p["at"]) / 3) ** 2)), 0)

    with pytest.raises(fal.InputError, match=r"^at acts"):
        fal.select(fal.assume(flare, {"at": 2450004.03, "b": 2.0}), 2450000 + TIMES, 3)


def test_neither_rounding_nor_a_guard_beyond_the_bounds_is_a_jump():
    def late_wave(p, t):
        return 1e4 + jnp.where(t > p[0], 0.5 * jnp.sin(p[1] * (t - p[0])), 0)

    guess = fal.assume(late_wave, np.array([3.0, 2]), dtype="float32")
    assert np.isfinite(fal.select(guess, 10 * TIMES, 4, 1).stderr)
    fit = fal.fit(
        lambda p, x: jnp.where(p["q"] <= 1, p["q"] * x, 0),
        {"q": 0.5},
        TIMES,
        0.95 * TIMES,
        0.1,
        bounds={"q": (0, 1)},
    )
    assert_allclose(fal.select(fit, TIMES, 1, error=0.1, strategy=fal.DOptimal()).indices, 79)
    assert np.isfinite(fal.select(fit, TIMES, 1, error=0.1).rmse)


def test_a_solver_that_gives_up_at_another_start_does_not_end_the_fit(rng, monkeypatch):
    evaluations, evaluate = [], Objective.evaluate
    monkeypatch.setattr(
        Objective, "evaluate", lambda *given: evaluations.append(1) or evaluate(*given)
    )

    def growth(k, t):
        term, control = diffrax.ODETerm(lambda _, y, k: k * y**2), diffrax.PIDController(1e-4, 1e-4)
        options = {"stepsize_controller": control, "max_steps": 32}
        return diffrax.diffeqsolve(term, diffrax.Bosh3(), 0, t, 0.1, 1.0, k, **options).ys[0]

    t = TIMES / 10
    y = 1 / (1 - 0.5 * t) + 0.5 * rng.normal(size=80)
    exact = least_squares(lambda k: 1 / (1 - k * t) - y, 0.5).x
    assert_allclose(fal.fit(growth, 0.5, t, y).params, exact, rtol=1e-2)
    # The solver's derivative is slightly off, which must not keep the search creeping.
    assert len(evaluations) < 100


def test_a_zero_dose_in_a_constant_grid_and_errors_of_complex_outputs():
    doses = np.array([0.0, 1, 3])
    guess = fal.assume(lambda p, x: x / (1 + (doses / p[0]) ** p[1]), np.array([1.0, 0.7]))
    assert_allclose(guess.factors([1.0])[0, 0, :2], [[0, 0], [0.7 / 4, 0]], atol=1e-9)
    spectrum = fal.assume(lambda p, x: p * x * jnp.full(3, 1 + 1j), 1.0, fal.Gaussian(0))
    assert_allclose(fal.fisher_scores(spectrum, [1.0], error=[[1, 2, 2]]), [3])


def scaled(p, x, shift=0):
    return p * x**POWER + shift


def test_partials_and_pickles_keep_their_function_too(monkeypatch):
    fit, guess = (
        fal.fit(scaled, 1.0, TIMES, 2 * TIMES, 0.1),
        fal.assume(partial(scaled, shift=0), 2.0),
    )
    monkeypatch.setitem(globals(), "POWER", 3)
    for source in (guess, pickle.loads(pickle.dumps(fit))):
        assert_allclose(source.predict(TIMES), 2 * TIMES)


def test_a_change_to_any_labelled_row_is_refused():
    gains, rows = np.ones(200), np.arange(200)
    fit = fal.fit(lambda p, i: p * jnp.asarray(gains)[i], 1.0, rows, 2 * gains, 0.1)
    gains[1] = 50
    with pytest.raises(fal.InputError, match="changed since"):
        fit.predict(rows)
