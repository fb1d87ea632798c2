"""The relative efficiency of the estimators from several likelihoods for one model."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from likewise.errors import ModelError, check_choice
from likewise.inference.estimation.curvature import InformationEigendecomposition
from likewise.inference.estimation.sandwich import compute_sandwich
from likewise.inference.fit import Fit
from likewise.inference.model import Model


def efficiency(
    choices: Mapping[str, Model | Fit],
    params: Mapping[str, ArrayLike] | None = None,
    reference: str | None = None,
    seed: int | None = 0,
) -> pd.DataFrame:
    """Compute the Godambe standard errors and relative efficiencies of several estimators.

    Parameters
    ----------
    choices : mapping of str to Model or Fit
        Models or fits with the same parameters, by name.
    params : mapping, optional
        The parameter values at which to compare. The default is the estimates of `reference`.
    reference : str, optional
        A key of `choices`. The default is "full" if present, and otherwise the first key.
    seed : int or None, default 0
        The seed for any simulation that a model in `choices` requires.

    Returns
    -------
    pandas.DataFrame
        One row for each choice, with the columns `("se", parameter)` and
        `("efficiency", parameter)`: the variance of the reference over that of the choice.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> import likewise as lw
    >>> def moments(params, rows):
    ...     return params["mu"], 0.9 ** jnp.abs(rows["t"][:, None] - rows["t"])
    >>> data = {"t": [0.0, 1.0, 10.0], "y": [0.2, -0.1, 0.4]}
    >>> full = lw.models.composite(moments, data, components="full", start={"mu": 0.0})
    >>> choices = {"full": full, "independence": full.using(components="independence")}
    >>> lw.models.efficiency(choices, {"mu": 0.0})["efficiency", "mu"].round(2).to_dict()
    {'full': 1.0, 'independence': 0.96}
    """
    is_valid = isinstance(choices, Mapping) and all(
        isinstance(c, Model | Fit) for c in choices.values()
    )
    if not is_valid or not choices:
        raise ModelError("efficiency takes a dict of models or fits, by name.")
    reference = reference or ("full" if "full" in choices else next(iter(choices)))
    check_choice("reference", reference, choices)
    if params is None:
        reference_choice = choices[reference]
        params = (
            reference_choice
            if isinstance(reference_choice, Fit)
            else reference_choice.fit(seed=seed)
        ).params.to_dict()
    errors = pd.DataFrame(
        {name: _compute_standard_errors(choice, params, seed) for name, choice in choices.items()}
    ).T
    ratios = (errors.loc[reference] / errors) ** 2
    return pd.concat({"se": errors, "efficiency": ratios}, axis=1)


def _compute_standard_errors(
    choice: Model | Fit, params: Mapping[str, ArrayLike], seed: int | None
) -> pd.Series:
    if isinstance(choice, Fit):
        model, likelihood, calibration = choice.model, choice.likelihood, choice.calibration
    else:
        model = choice
        calibration = likelihood = model.likelihood("auto", seed)
    parameters = model.parameters
    x = model.at(params).x
    jacobian, curvature = parameters.jacobian(x), likelihood.compute_sensitivity(x)
    fixed_mask = np.isin(parameters.names, list(choice.fixed) if isinstance(choice, Fit) else [])
    tangent = (
        np.linalg.svd(jacobian[fixed_mask])[2][fixed_mask.sum() :].T
        if fixed_mask.any()
        else np.eye(len(x))
    )
    decomposition = InformationEigendecomposition.from_information(
        likelihood.compute_information(x) if curvature is None else curvature, tangent
    )
    covariance = (
        jacobian
        @ compute_sandwich(decomposition.inverse, calibration.compute_variability(x))
        @ jacobian.T
    )
    errors = np.where(
        decomposition.is_unidentified(jacobian), np.inf, np.sqrt(np.abs(np.diag(covariance)))
    )
    return pd.Series(errors, parameters.names)[~fixed_mask]
