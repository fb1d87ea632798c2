import numpy as np
import pandas as pd
import pytest

import likewise as lw

SHAPES = {
    "bump": lambda t: np.exp(-(((t - 0.5) / 0.15) ** 2)),
    "twin": lambda t: np.sin(2 * np.pi * t) ** 2,
    "wave": lambda t: np.sin(2 * np.pi * t),
}


def simulate_curves(curves_per_class, seed):
    """A long table of warped curves on unequal grids. `true_time` is the time before warping."""
    rng, parts = np.random.default_rng(seed), []
    for number, kind in enumerate(np.repeat(list(SHAPES), curves_per_class)):
        fraction = np.sort(np.r_[0, rng.random(rng.integers(25, 35)), 1])
        warped = fraction ** np.exp(rng.normal(0, 0.25))
        values = SHAPES[kind](warped) + rng.normal(0, 0.03, len(fraction))
        time = fraction * rng.uniform(8, 12)
        columns = {"curve": number, "kind": kind, "time": time, "z": values, "true_time": warped}
        parts.append(pd.DataFrame(columns))
    return pd.concat(parts, ignore_index=True)


@pytest.fixture(scope="session")
def truth():
    return simulate_curves(6, seed=1)


@pytest.fixture(scope="session")
def train(truth):
    return truth.drop(columns="true_time")


@pytest.fixture(scope="session")
def new_curves():
    return simulate_curves(3, seed=2).drop(columns="true_time")


@pytest.fixture
def many_curves():
    return simulate_curves(30, seed=3)


@pytest.fixture(scope="session")
def classifier(train):
    return lw.CurveClassifier().fit(train, "kind")
