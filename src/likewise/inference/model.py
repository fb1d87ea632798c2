"""The base class of all models: a `ModelDescription` with `fit` and `loglik`."""

from collections.abc import Callable, Mapping
from typing import Any, Never

import pandas as pd

from likewise.errors import check_choice, check_options
from likewise.inference.description import Candidate, ModelDescription, Observations, Term
from likewise.inference.fit import Fit
from likewise.likelihoods.base import ValueWithError

__all__ = ["Candidate", "Model", "Observations", "Term"]


class Model(ModelDescription[Fit]):
    """A family of distributions, bound to its data. `likewise.model` returns one."""

    #: For each `method` that is a model of another class, a factory that takes `method=`.
    alternative_model_factories: Mapping[str, Callable[..., Model]] = {}

    def fit(
        self,
        method: str | None = None,
        *,
        start: Mapping[str, Any] | None = None,
        fixed: Mapping[str, Any] | None = None,
        seed: int | None = None,
        **unknown: Never,
    ) -> Fit:
        """Maximise the likelihood.

        Parameters
        ----------
        method : str, optional
            "auto" or one of this model's `methods`. By default, the value given to
            `likewise.model`, or else "auto".
        start : mapping, optional
            Starting values by parameter name.
        fixed : mapping, optional
            Values by name of the parameters that are not estimated.
        seed : int, optional
            The random seed of a sampled likelihood. By default, the value given to
            `likewise.model`, or else 0.

        Returns
        -------
        Fit

        Examples
        --------
        >>> import likewise as lw
        >>> model = lw.model("Reaction ~ Days", lw.dataset("sleepstudy"))
        >>> fit = model.fit(fixed={"Days": 10})
        """
        check_options(unknown, ("start", "fixed", "seed"), "option of fit")
        if method and method in self.alternative_model_factories:
            return self.alternative_model_factories[method](method=method).fit(
                start=start, fixed=fixed, seed=seed
            )
        method = method or self.fit_defaults.get("method") or "auto"
        check_choice("method", method, ["auto", *self.methods])
        start, fixed = (
            self._merge_fit_defaults("start", start),
            self._merge_fit_defaults("fixed", fixed),
        )
        seed = self.fit_defaults.get("seed") if seed is None else seed
        return Fit.from_model(self, method, start, fixed, seed or 0)

    def loglik(
        self,
        params: Mapping[str, Any] | None = None,
        method: str | None = None,
        seed: int | None = 0,
    ) -> ValueWithError:
        """Evaluate the log-likelihood at given parameters.

        Parameters
        ----------
        params : mapping, optional
            Values by name, on the natural scale.
        method : str, optional
            "auto", "bridge", "monte-carlo" or one of this model's `methods`. The default is as in
            `fit`.
        seed : int or None, default 0
            The random seed, if the likelihood is sampled.

        Returns
        -------
        ValueWithError
            The log-likelihood in `value`, and its numerical error in `se`.

        Examples
        --------
        >>> value = model.loglik({"Intercept": 250, "Days": 10, "sigma": 48}).value
        """
        from likewise.inference.comparison.candidates import compute_candidate_loglik

        if method and method in self.alternative_model_factories:
            return self.alternative_model_factories[method](method=method).loglik(params, seed=seed)
        return compute_candidate_loglik(
            self.at(params), method or self.fit_defaults.get("method") or "auto", seed
        )

    def predict_for_residual_plot(self, fit: Fit) -> pd.Series | pd.DataFrame:
        return fit.predict()
