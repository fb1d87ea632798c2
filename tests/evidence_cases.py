"""The models of `cases/evidence.json`, and variants of its spike and slab."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import reference
from jax.scipy.stats import norm
from numpyro import plate, sample
from scipy import stats

import likewise as lw

BOX = -4.0, 8.0


def sample_box(lower, upper, dim):
    return sample("x", dist.Uniform(lower, upper).expand([dim]).to_event(1))


def make_spike_and_slab(spike_mean, slab_mean, spike_sd=0.08**0.5, slab_sd=0.8**0.5):
    """Return a model of two normal components under a uniform prior, and its log evidence."""
    means, sds = np.array([spike_mean, slab_mean], float), np.array([[spike_sd], [slab_sd]])

    def function(means, sds):
        terms = norm.logpdf(sample_box(*BOX, means.shape[1]), means, sds).sum(1)
        numpyro.factor("likelihood", jnp.logaddexp(terms[0], terms[1]))

    masses = stats.norm.cdf(BOX[1], means, sds) - stats.norm.cdf(BOX[0], means, sds)
    expected = np.log(masses.prod(1).sum()) - means.shape[1] * np.log(BOX[1] - BOX[0])
    return lw.model(partial(function, means, sds), {}), expected


def draw_spike_and_slab(dim, layout, rng):
    """Random positions and widths. The means differ in 1 to 3 coordinates, in all, or in none."""
    slab_mean = rng.uniform(-1, 5, dim)
    spike_mean = slab_mean.copy()
    size = {"sparse": rng.integers(1, 4), "dense": dim, "nested": 0}[layout]
    axes = rng.choice(dim, size, replace=False)
    spike_mean[axes] = rng.uniform(-3, 7, size)
    if layout == "sparse":
        spike_mean[axes] = np.where(slab_mean[axes] < 2, 1, -1) * rng.uniform(3, 5, size)
        spike_mean[axes] += slab_mean[axes]
    return make_spike_and_slab(
        spike_mean, slab_mean, np.exp(rng.uniform(np.log(0.03), np.log(0.3)))
    )


def make_spike_and_slab_10():
    return make_spike_and_slab(np.r_[6, 6, np.zeros(8)], np.r_[2.5, 2.5, np.zeros(8)])[0]


def make_gaussian_shells_30():
    def function():
        x, centre = sample_box(-6.0, 6.0, 30), np.r_[3.5, np.zeros(29)]
        shells = [norm.logpdf(jnp.linalg.norm(x - c), 2, 0.1) for c in (centre, -centre)]
        numpyro.factor("likelihood", jnp.logaddexp(*shells))

    return lw.model(function, {})


def make_eggbox():
    def function():
        numpyro.factor("likelihood", (2 + jnp.cos(sample_box(0.0, 10 * np.pi, 2) / 2).prod()) ** 5)

    return lw.model(function, {})


def make_pima():
    data = reference.table("pima.csv")
    covariates = data.drop(columns="y")
    x = np.column_stack([np.ones(len(data)), (covariates - covariates.mean()) / covariates.std()])

    def function(x, y):
        beta = sample("beta", dist.Normal(jnp.zeros(5), 10.0))
        sample("y", dist.Bernoulli(logits=x @ beta), obs=y)

    return lw.model(function, {"x": x, "y": data["y"].to_numpy()})


def make_nile_local_level():
    def function(y):
        a, b = sample("a", dist.HalfNormal(100.0)), sample("b", dist.HalfNormal(200.0))
        x0 = sample("x0", dist.Normal(1000.0, 300.0))
        sample("y", dist.Normal(x0 + sample("x", dist.GaussianRandomWalk(a, len(y))), b), obs=y)

    return lw.model(function, {"y": reference.table("nile.csv")["y"].to_numpy(float)})


def make_radon(centred=True):
    data = reference.table("radon.csv")
    county = data["county_idx"].to_numpy() - 1

    def function(log_uppm, floor_measure, log_radon):
        mu, b1, b2 = (sample(name, dist.Normal(0.0, 10.0)) for name in ("mu", "b1", "b2"))
        sigma, tau = (sample(name, dist.HalfNormal(1.0)) for name in ("sigma", "tau"))
        with plate("counties", county.max() + 1):
            if centred:
                alpha = sample("alpha", dist.Normal(mu, tau))
            else:
                alpha = mu + tau * sample("z", dist.Normal(0.0, 1.0))
        mean = alpha[county] + b1 * log_uppm + b2 * floor_measure
        sample("log_radon", dist.Normal(mean, sigma), obs=log_radon)

    return lw.model(function, data.drop(columns="county_idx"))


def make_galaxies(component_count):
    def function(y):
        weights = sample("weights", dist.Dirichlet(jnp.ones(component_count)))
        with plate("components", component_count):
            variance = sample("variance", dist.InverseGamma(3.0, 6.0))
            mean = sample("mean", dist.Normal(20.0, jnp.sqrt(variance / 0.05)))
        components = dist.Normal(mean, jnp.sqrt(variance))
        with plate("rows", len(y)):
            sample("y", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=y)

    return lw.model(function, {"y": reference.table("galaxies.csv")["y"].to_numpy()})


#: By label: the id of the reference case, and the function that builds its model.
CASES = {
    "spike_and_slab_10": ("spike_and_slab_10", make_spike_and_slab_10),
    "gaussian_shells_30": ("gaussian_shells_30", make_gaussian_shells_30),
    "eggbox": ("eggbox", make_eggbox),
    "pima": ("pima", make_pima),
    "nile_local_level": ("nile_local_level", make_nile_local_level),
    "radon": ("radon", make_radon),
    "radon_noncentred": ("radon", partial(make_radon, centred=False)),
    "galaxies_3": ("galaxies_3", partial(make_galaxies, 3)),
    "galaxies_4": ("galaxies_4", partial(make_galaxies, 4)),
}


def load_case(label):
    """Return the model, its reference log evidence and the standard error of that value."""
    case_id, make_model = CASES[label]
    expected = reference.case("evidence", case_id)["expect"]
    return make_model(), expected["log_evidence"], expected["se"]
