"""`compare` and `compare_draws`: ranking candidates by likelihood or information criterion."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd

from likewise.errors import ModelError, check_choice, check_integer
from likewise.inference.comparison.result import Comparison
from likewise.inference.comparison.same_data import check_same_data
from likewise.inference.fit import Fit
from likewise.inference.model import Candidate, Model
from likewise.keywords import check_keywords
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng

_MAX_DRAWS = 1_000_000


@check_keywords
def compare(
    candidates: Mapping[Any, Fit | Candidate | Model] | Sequence[Fit] | pd.DataFrame,
    *,
    method: str = "auto",
    tol: float = 0.05,
    prior: Mapping[Any, float] | None = None,
    criterion: str | None = None,
    common_rows: bool = False,
    draws: int | None = None,
    seed: int | None = 0,
    n_jobs: int = 1,
) -> Comparison:
    """Rank fits by an information criterion, or models with no free parameters by likelihood.

    Parameters
    ----------
    candidates : dict, list or DataFrame
        At least two fits, results of `model.at(params)`, or models with no free parameters, by name
        or in a list. Fits cannot be mixed with the other two. Alternatively, a square table of log
        truncated ratios.
    method : str, default "auto"
        "auto" uses the cheapest exact method, "bridge" always samples, and "truncated" is Olsen's
        estimator. A method of the candidates' models, such as "laplace", is also accepted.
    tol : float, default 0.05
        The target standard error of a log likelihood ratio.
    prior : dict, optional
        Prior weights by candidate name. By default they are equal.
    criterion : {"aic", "bic", "loglik"}, optional
        What ranks fits. The default is "aic".
    common_rows : bool, default False
        Whether to refit the fits on the rows that all of them use.
    draws : int, optional
        For method="truncated": the number of draws for each candidate.
    seed : int, default 0
        The seed of any sampling.
    n_jobs : int, default 1
        The number of workers that integrate the candidates.

    Returns
    -------
    Comparison
        The ranking with its numerical errors, and likelihood ratio tests between nested fits.

    Examples
    --------
    >>> import likewise as lw
    >>> data = lw.dataset("sleepstudy")
    >>> fits = {"flat": lw.fit("Reaction ~ 1", data), "trend": lw.fit("Reaction ~ Days", data)}
    >>> lw.compare(fits).best
    'trend'
    """
    _check_tol_and_seed(tol, seed)
    if draws is not None and method != "truncated":
        raise ModelError("draws= applies to method='truncated'. Other methods sample until tol.")
    if draws is not None:
        check_integer("draws", draws, 2, _MAX_DRAWS)
    if isinstance(candidates, pd.DataFrame | np.ndarray):
        from likewise.inference.comparison.truncated import build_truncated_comparison, read_table

        check_choice("method for a table of log d_jk", method, ["auto", "truncated"])
        return build_truncated_comparison(*read_table(candidates), prior, tol)

    named = _name_candidates(candidates)
    fits = {name: fit for name, fit in named.items() if isinstance(fit, Fit)}
    if len(fits) == len(named):
        return _compare_fits(fits, method, tol, prior, criterion, common_rows, seed, n_jobs)
    if fits:
        raise ModelError(
            f"The fit {next(iter(fits))!r} cannot be ranked with Bayesian models or models at "
            "given parameters: its likelihood was maximised, and theirs were not. Compare fits "
            "alone, or fix its parameters with fit.model.at(fit.params)."
        )
    if common_rows or criterion not in (None, "loglik"):
        raise ModelError("criterion= and common_rows= apply to fits. These rank by likelihood.")
    fixed = {name: _to_candidate(name, value) for name, value in named.items()}
    check_same_data({name: candidate.model for name, candidate in fixed.items()})
    return _compare_fixed(fixed, method, tol, prior, draws, seed, n_jobs)


@check_keywords
def compare_draws(
    log_joints: Mapping[Any, Callable[[Array], Any]],
    draws: Mapping[Any, Any],
    *,
    var_names: str | Sequence[str] | Mapping[Any, str | Sequence[str]] | None = None,
    method: Literal["auto", "bridge", "truncated"] = "auto",
    tol: float = 0.05,
    prior: Mapping[Any, float] | None = None,
    seed: int | None = 0,
) -> Comparison:
    """Rank log joint densities by their integrals, given posterior draws from any sampler.

    Parameters
    ----------
    log_joints : dict of callables
        By candidate name, a function from points of shape (n, dim) to log joint densities of shape
        (n,), including every normalising constant.
    draws : dict
        By the same names, posterior draws: an array (n, dim) or (chains, n, dim), a data frame or
        an ArviZ object.
    var_names : str, list or dict, optional
        The ArviZ variables or data frame columns, in the order in which the log joint takes them:
        one list for all candidates, or a dict of lists by candidate. A variable on which a log
        joint does not depend is an error.
    method : {"auto", "bridge", "truncated"}, default "auto"
        As in `compare`.
    tol : float, default 0.05
        The target standard error of a log ratio.
    prior : dict, optional
        Prior weights by candidate name. By default they are equal.
    seed : int, default 0
        The seed of any sampling.

    Returns
    -------
    Comparison
        The ranking by marginal likelihood, with its numerical errors.

    Examples
    --------
    >>> import numpy as np
    >>> import likewise as lw
    >>> z = np.random.default_rng(0).normal(size=(2000, 1))
    >>> log_joints = {"a": lambda x: -x[:, 0] ** 2 / 2, "b": lambda x: -x[:, 0] ** 2 / 8}
    >>> lw.compare_draws(log_joints, {"a": z, "b": 2 * z}).best
    'b'
    """
    from likewise.inference.comparison.draws import compare_external_draws

    _check_tol_and_seed(tol, seed)
    check_choice("method", method, ["auto", "bridge", "truncated"])
    if not (isinstance(log_joints, Mapping) and isinstance(draws, Mapping)):
        raise ModelError("Give the log joints and the draws as two dicts with the same names.")
    if unmatched := [
        name for name in (*log_joints, *draws) if (name in draws) != (name in log_joints)
    ]:
        raise ModelError(f"{unmatched[0]!r} needs both a log joint and draws, under the same name.")
    return compare_external_draws(
        _name_candidates(log_joints), draws, var_names, method, tol, prior, seed
    )


def _compare_fits(
    fits: dict[Any, Fit],
    method: str,
    tol: float,
    prior: Mapping[Any, float] | None,
    criterion: str | None,
    common_rows: bool,
    seed: int | None,
    n_jobs: int,
) -> Comparison:
    from likewise.api.loading import refit_on_common_rows
    from likewise.inference.comparison.fits import compare_fits

    if method != "auto":
        raise ModelError(
            f"Fits already hold their likelihoods, so method={method!r} does not apply. Refit with "
            "another method, or compare fit.model.at(fit.params)."
        )
    compared = refit_on_common_rows(fits) if common_rows else fits
    return compare_fits(compared, criterion, prior, tol, seed, n_jobs)


def _compare_fixed(
    candidates: dict[Any, Candidate],
    method: str,
    tol: float,
    prior: Mapping[Any, float] | None,
    draws: int | None,
    seed: int | None,
    n_jobs: int,
) -> Comparison:
    from likewise.inference.comparison.candidates import SAMPLING_METHODS, compare_candidates
    from likewise.inference.comparison.common_space import compute_truncated_table
    from likewise.inference.comparison.truncated import build_truncated_comparison

    @cache
    def truncated() -> Comparison:
        table = compute_truncated_table(candidates, draws, seed)
        return build_truncated_comparison(list(candidates), table, prior, tol)

    model_methods = [name for candidate in candidates.values() for name in candidate.model.methods]
    check_choice(
        "method", method, dict.fromkeys(["auto", "truncated", *SAMPLING_METHODS, *model_methods])
    )
    if method == "truncated":
        return truncated()
    result = compare_candidates(
        candidates,
        method,
        tol,
        prior,
        seed,
        1 if any(c.model.is_partitioned for c in candidates.values()) else n_jobs,
    )
    result.compute_truncated = lambda: truncated().truncated
    return result


def _check_tol_and_seed(tol: float, seed: int | None) -> None:
    if not (isinstance(tol, Real) and 0 < tol < np.inf):
        raise ModelError(f"tol must be a positive number, not {tol!r}.")
    make_rng(seed)


def _name_candidates(candidates: Any) -> dict[Any, Any]:
    if isinstance(candidates, list | tuple):
        models = [getattr(candidate, "model", candidate) for candidate in candidates]
        names = [getattr(model, "description", "") for model in models]
        if len(set(names)) < len(names):
            names = [f"{number}: {name}" for number, name in enumerate(names, 1)]
        candidates = dict(zip(names, candidates, strict=True))
    if not isinstance(candidates, Mapping):
        raise ModelError("Give the candidates by name, as in compare({'a': first, 'b': second}).")
    if len(candidates) < 2:
        raise ModelError(f"A comparison needs at least two candidates, not {len(candidates)}.")
    return dict(candidates)


def _to_candidate(name: Any, value: Any) -> Candidate:
    if isinstance(value, Candidate):
        return value
    if not isinstance(value, Model):
        raise ModelError(
            f"The candidate {name!r} must be a fit, a model from likewise.model, or "
            f"model.at(params), not a {type(value).__name__}."
        )
    fixed_values = value.flatten_values(value.fit_defaults.get("fixed") or {})
    if free_names := [p for p in value.parameters.names if p not in fixed_values]:
        raise ModelError(
            f"The model {name!r} has free parameters ({', '.join(free_names[:6])}). Fit it, or "
            "give them values with model.at(params)."
        )
    return value.at()
