"""A family with its link, and a family bound to a response."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from likewise.distributions.families.base import (
    Arrays,
    AuxiliaryParameter,
    Distribution,
    PenalisedDomain,
    Reparametrised,
    Weighted,
)
from likewise.distributions.families.continuous import Beta, Gamma, Gaussian, StudentT
from likewise.distributions.families.counts import Bernoulli, Binomial, NegativeBinomial, Poisson
from likewise.distributions.families.large_counts import select_count_distribution
from likewise.distributions.families.ordinal import Ordinal
from likewise.distributions.families.responses import Response
from likewise.distributions.families.weibull import AcceleratedWeibull, RelativeHazard, Weibull
from likewise.distributions.families.zeros import Hurdle, ZeroInflated
from likewise.distributions.links import CDF_LINKS, LINKS
from likewise.errors import ModelError, check_choice
from likewise.numerics.arrays import Array

FAMILIES: dict[str, type[Distribution]] = {
    "gaussian": Gaussian,
    "binomial": Binomial,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "gamma": Gamma,
    "beta": Beta,
    "student_t": StudentT,
    "ordinal": Ordinal,
    "weibull": Weibull,
    "cox": RelativeHazard,
}
#: The distance from its bounds at which a linear predictor is evaluated.
_BOUND_MARGIN = 1e-6
_ZERO_MODEL_FAMILIES = ("binomial", "poisson", "negative_binomial", "gamma", "beta")
_ADVICE_BY_ALIAS = {
    "normal": "Use 'gaussian'.",
    "logistic": "Use 'binomial'.",
    "exponential": "Use 'weibull' with fixed={'shape': 1}.",
    "lognormal": "Fit log(y) as 'gaussian'. Censored times need 'weibull' or 'cox'.",
    "quasipoisson": "Use 'negative_binomial', or 'poisson' and then fit.robust().",
    "quasibinomial": "Use 'binomial' and then fit.robust(), or give each row a random effect.",
    "nbinom2": "Use 'negative_binomial'.",
}


@dataclass(frozen=True)
class Family:
    """A distribution with its link, and any model for its zeros."""

    name: str
    kind: type[Distribution]
    link: str
    zeros: Literal["inflated", "hurdle"] | None = None
    #: Whether "s" is the log of the dispersion parameter, as under a dispersion formula.
    log_dispersion: bool = False

    @classmethod
    def from_name(
        cls,
        name: str,
        link: str | None = None,
        parameterisation: str | None = None,
        zeros: Literal["inflated", "hurdle"] | None = None,
        log_dispersion: bool = False,
    ) -> Family:
        if advice := _ADVICE_BY_ALIAS.get(str(name).lower()):
            raise ModelError(f"There is no family {name!r}. {advice}")
        check_choice("family", name, FAMILIES)
        kind = FAMILIES[name]
        if parameterisation is not None:
            if name != "weibull":
                raise ModelError("parameterisation= applies only to family='weibull'.")
            check_choice("parameterisation", parameterisation, ["ph", "aft"])
            kind = AcceleratedWeibull if parameterisation == "aft" else kind
        if link is not None:
            check_choice(f"{name} link", link, kind.links)
        if zeros and name not in _ZERO_MODEL_FAMILIES:
            raise ModelError(
                f"Zero inflation and hurdles apply to {', '.join(_ZERO_MODEL_FAMILIES)}."
            )
        if log_dispersion and not kind.parameters:
            advice = " Use family='negative_binomial'." if name == "poisson" else ""
            raise ModelError(f"The {name} family has no dispersion to model.{advice}")
        if zeros and not kind.discrete:
            zeros = "hurdle"  # a density puts no mass on zero, so the two are one model
        return cls(name, kind, link or kind.links[0], zeros, log_dispersion)

    @property
    def parameters(self) -> tuple[AuxiliaryParameter, ...]:
        return self.kind.parameters

    @property
    def canonical(self) -> bool:
        """Whether the linear predictor is on the scale that the density is written on."""
        return self.link == self.kind.scale

    @property
    def normal(self) -> bool:
        """Whether the response is normal, with the linear predictor as its mean."""
        return self.name == "gaussian" and self.canonical

    @property
    def is_linear_model(self) -> bool:
        """Whether it is normal, and has one variance for all the rows."""
        return self.normal and not self.log_dispersion

    @property
    def is_concave(self) -> bool:
        """Whether the log density is concave in the linear predictor, whatever the data."""
        if self.zeros == "inflated" or self.name in ("student_t", "beta"):
            return False
        if self.name in ("binomial", "ordinal"):
            return self.link != "cauchit"
        return self.canonical and not (self.zeros and self.name == "negative_binomial")

    @property
    def predictor_bounds(self) -> tuple[float, float] | None:
        """The range of the linear predictor, if the data allow the mean to reach an end of it."""
        if self.name == "binomial":
            return {"log": (-np.inf, 0.0), "identity": (0.0, 1.0)}.get(self.link)
        return (0.0, np.inf) if self.kind.discrete and self.link in ("identity", "sqrt") else None

    def at(self, eta: Array, extras: Arrays, data: Arrays | None = None) -> Distribution:
        """The distribution at these predictors. Without `data` it has no derivatives."""
        data = data or {}
        if self.kind is Ordinal:
            return Ordinal(data, eta, extras, CDF_LINKS[self.link])
        power = self.parameters[0].power if self.log_dispersion else None
        with np.errstate(all="ignore"):
            series = (
                [eta]
                if self.canonical
                else LINKS[self.link].compute_mean_on_scale(self.kind.scale, eta)
            )
            if power:
                extras = {**extras, "s": np.exp(extras["s"] / power)}
        result = self.kind(data, series[0], extras)
        if self.zeros == "inflated":
            result = ZeroInflated(result, extras["z"])
        elif self.zeros == "hurdle":
            zero_data = {"trials": np.ones(()), **data, "y": np.zeros(())}
            at_zero = self.kind(zero_data, series[0], extras) if self.kind.discrete else None
            result = Hurdle(result, extras["z"], at_zero)
        if power:
            result = Reparametrised(result, "s", [extras["s"] / power**k for k in range(4)])
        return result if self.canonical else Reparametrised(result, "e", series)


class Density:
    """A family bound to a response, with what depends on the data alone computed once."""

    def __init__(self, family: Family, response: Response, weights: Array | None = None) -> None:
        if family.name == "binomial" and response.trials is None:
            if family.zeros:
                raise ModelError("Extra zeros cannot be told from failures in a binary response.")
            family = replace(family, kind=Bernoulli)
        family = replace(family, kind=select_count_distribution(family.kind, response))
        self.family, self.weights = family, weights
        zero = response.y == 0 if family.zeros else None
        if zero is not None and not family.kind.discrete:
            response = replace(response, y=np.where(zero, 0.5, response.y))
        self.data = family.kind.prepare(response)
        if zero is not None:
            self.data |= {"zero": zero, "constant": np.where(zero, 0.0, self.data["constant"])}

    def at(self, eta: Array, extras: Arrays) -> Distribution:
        """Weighted log densities less `constants`, and their derivatives, for any leading axes."""
        if bounds := self.family.predictor_bounds:
            inside = np.clip(eta, bounds[0] + _BOUND_MARGIN, bounds[1] - _BOUND_MARGIN)
            inner = self.family.at(inside, extras, self.data)
            result: Distribution = PenalisedDomain(inner, eta - inside, eta - np.clip(eta, *bounds))
        else:
            result = self.family.at(eta, extras, self.data)
        return result if self.weights is None else Weighted(result, self.weights)

    @property
    def constants(self) -> Array:
        """The weighted term of each row's log density that `at` leaves out."""
        constants = np.broadcast_to(self.data["constant"], self.data["y"].shape)
        return constants if self.weights is None else self.weights * constants

    @cached_property
    def constant(self) -> Array:
        """`constants` summed over the rows."""
        return self.constants.sum(axis=-1)

    def take(self, rows: Any) -> Density:
        """Some rows, by a slice or an index array of any shape."""
        other = self._replace_data({k: v[..., rows] if v.ndim else v for k, v in self.data.items()})
        other.weights = None if self.weights is None else self.weights[rows]
        return other

    def take_replicates(self, replicates: Any) -> Density:
        """Some of the responses along the leading axis."""
        return self._replace_data(
            {k: v[replicates] if v.ndim > 1 else v for k, v in self.data.items()}
        )

    def _replace_data(self, data: dict[str, Array]) -> Density:
        other = copy(self)
        other.data = data
        vars(other).pop("constant", None)
        return other
