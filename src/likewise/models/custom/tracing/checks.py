"""Checks for errors in a user's function that JAX does not report."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import prod

import jax
import numpy as np

from likewise.errors import DataError, LikewiseError, ModelError
from likewise.likelihoods.base import Likelihood
from likewise.models.custom.blocks.probing import compute_flat_terms
from likewise.models.custom.tracing.indices import check_indices
from likewise.models.custom.tracing.precision import check_constant_precision, check_precision
from likewise.models.custom.tracing.program import Program
from likewise.numerics.arrays import Array


def check_program(program: Program, theta: Array) -> None:
    """Refuse out-of-range indices, mismatched shapes and rounded constants, at `theta`."""
    _check_shapes(program)
    density = program.density
    if program.call.is_eager:
        # Arithmetic on constants was done during tracing. Trace it too, unless shapes need it.
        with suppress(TypeError, IndexError):
            density = Program(replace(program.call, is_staged=True), program.sites).density
    check_constant_precision(density.jaxpr)
    for site in program.sites.observed.values():
        check_precision(site.values, f"The observed value of {site.name!r}")
    # Continuous latents are at their centres; discrete ones take their first and last values.
    ranks = np.unique(
        [0 * program.support_sizes, (program.support_sizes - 1).clip(0)], axis=0
    ).astype(float)
    check_indices(density, *((theta, w, program.response) for w in ranks))


def _check_shapes(program: Program) -> None:
    """Refuse observations that broadcast to more terms, unless each term has its own weight."""
    for name, site in program.sites.observed.items():
        terms = program.density.shapes.terms[name]
        if 1 < prod(site.batch_shape) < terms.size != site.weight_count:
            raise ModelError(
                f"The observations of {name!r} have shape {site.values.shape} and their log "
                f"density has shape {terms.shape}, so each would be counted many times."
            )


def check_observations(program: Program) -> None:
    """Refuse data with no rows, and labels observed as if they were measurements."""
    data = program.call.data
    if not program.row_count or not program.observed_term_mask.any():
        raise DataError("The data have no rows.")
    if not program.used_rows.any():
        raise DataError(f"All {program.row_count:,} rows are masked, so nothing is observed.")
    for site in program.sites.observed.values():
        for name, levels in data.levels.items():
            if not site.is_discrete and np.array_equal(site.values, data.entries[name]):
                raise DataError(
                    f"{name!r} holds labels such as {levels[0]!r}, but is observed from a "
                    "continuous distribution. Give it as numbers."
                )


def check_interior(likelihood: Likelihood, x: Array, fixed_mask: Array) -> None:
    """Raise ModelError if optimisation stopped at `x` on the edge of a zero-likelihood region."""
    gradient, parameters = likelihood.evaluate(x).gradient, likelihood.parameters
    is_steep = ~fixed_mask & (np.abs(gradient) > 1e-2) & (np.abs(gradient) < 1e6)
    for step in np.diag(1e-5 * np.sign(gradient))[is_steep]:
        if likelihood.compute_value(x + step) == -np.inf:
            values = parameters.to_natural(x)
            index = np.argmax(np.abs(parameters.to_natural(x + step) - values))
            raise ModelError(
                f"The likelihood rises to {parameters.names[index]} = {values[index]:.6g}, beyond "
                "which the data are impossible, as when a support moves with a parameter. Standard "
                "errors and chi-square tests are invalid at such a boundary. Set it with fixed= to "
                "estimate the others, or if it is a limit of the parameter, state it as one."
            )


def make_infeasible_start_error(program: Program, theta: Array, w: Array) -> LikewiseError:
    """Build the error that names the site with a non-finite density at the initial values."""
    terms = program.density.map(compute_flat_terms, (theta, program.response), [w[None]])[0]
    non_finite = np.flatnonzero(~np.isfinite(terms))
    if not len(non_finite):
        return ModelError(
            "The log-likelihood has no finite derivatives at the initial values. Try others with "
            "start=, and look for a jnp.where whose unused branch is NaN or infinite."
        )
    name, term_range = next(
        pair for pair in program.term_ranges.items() if int(non_finite[0]) in pair[1]
    )
    index = non_finite[0] - term_range.start
    site = program.sites.observed.get(name)
    if site is not None and terms[non_finite[0]] == -np.inf and index < site.values.size:
        return DataError(
            f"The value {site.values.ravel()[index]:g} of {name!r} is impossible under its "
            "distribution, at the initial values and at every other start that was tried. If "
            "its support depends on a parameter, give a start= that covers the data."
        )
    return ModelError(
        f"The log density of {name!r} is {terms[non_finite[0]]} at the initial values, and no "
        "other start was finite. Give other values with start=, or constrain the parameters."
    )


@contextmanager
def translate_errors() -> Iterator[None]:
    """Convert an exception in the user's function to a `ModelError` that suggests a fix."""
    try:
        yield
    except LikewiseError:
        raise
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise ModelError(
            "The function uses a parameter or a latent as an ordinary number. Use jax.numpy in "
            "place of numpy, math or scipy, also for an array that it indexes, and jnp.where in "
            "place of `if`."
        ) from error
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"The function failed with {type(error).__name__}: {cause}") from error
