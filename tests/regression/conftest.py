import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def rows():
    """A response for each family, from one mean."""
    rng, n = np.random.default_rng(1), 150
    x, g = rng.uniform(-1, 1, n), rng.choice(list("abc"), n)
    mu = np.exp(0.9 + 0.4 * x + 0.2 * (g == "b"))
    time = rng.weibull(1.5, n) * mu
    columns = {
        "x": x,
        "g": g,
        "h": rng.choice(["u", "v"], n),
        "size": rng.gamma(8, mu / 8),
        "heavy": mu + 0.3 * rng.standard_t(3, n),
        "share": rng.beta(2 * mu, 6),
        "hit": (rng.random(n) < mu / 7).astype(int),
        "count": rng.poisson(2 * mu * rng.gamma(3, 1 / 3, n)),
        "sparse": rng.poisson(2 * mu * rng.gamma(4, 1 / 4, n)) * (rng.random(n) > 0.3),
        "grade": np.digitize(x + rng.logistic(size=n), [-1, 0, 1]),
        "time": np.minimum(time, 4),
        "event": (time < 4).astype(int),
        "entry": np.minimum(time, 4) * rng.random(n) * (rng.random(n) < 0.5) / 2,
        "times": rng.integers(1, 4, n),
    }
    return pd.DataFrame(columns)


MODELS = {
    "gaussian": ("size", {}),
    "binomial": ("hit", {}),
    "poisson": ("sparse", {"zero_inflation": "~ x"}),
    "negative_binomial": ("count", {}),
    "gamma": ("size", {"dispersion": "~ x"}),
    "beta": ("share", {}),
    "student_t": ("heavy", {}),
    "ordinal": ("grade", {}),
    "weibull": ("Surv(entry, time, event)", {}),
}


@pytest.fixture(params=MODELS, scope="session")
def family(request):
    """The response and the options of one model of each family."""
    response, options = MODELS[request.param]
    return response, {"family": request.param, **options}
