import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def clinics():
    """Tied, censored times with late entry, in 40 groups that share a gamma frailty."""
    rng = np.random.default_rng(3)
    g = np.repeat(np.arange(40), 4)
    x, f = rng.normal(size=160), rng.choice(["a", "b", "c"], 160)
    rate = rng.gamma(1.5, 1 / 1.5, 40)[g] * np.exp(0.6 * x + 0.4 * (f == "b"))
    start = np.where(rng.random(160) < 0.4, rng.integers(1, 4, 160), 0)
    time = np.ceil((start**1.3 + 20 * rng.exponential(size=160) / rate) ** (1 / 1.3))
    limit = start + rng.integers(3, 40, 160)
    columns = {"start": start, "time": np.minimum(time, limit), "status": 1 * (time <= limit)}
    return pd.DataFrame({**columns, "x": x, "f": f, "g": g, "site": g % 3})
