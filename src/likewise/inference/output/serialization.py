"""Writing a fit to a data-only file."""

from dataclasses import asdict
from os import PathLike

import numpy as np

from likewise.data.archive import write_archive
from likewise.data.formula.versions import get_formula_version
from likewise.inference.fitted import FitState


def save_fit(fit: FitState, path: str | PathLike[str]) -> None:
    """Write the estimates, and the recipe and table from which `load` rebuilds the model."""
    parameters = fit.model.parameters
    with np.errstate(all="ignore"):
        natural, jacobian = parameters.to_natural(fit.x), parameters.jacobian(fit.x)
    content = {
        **fit.model.get_saved_content(fit),
        "model_notes": list(fit.model.notes),
        "names": parameters.names,
        "iterate": natural,
        "jacobian": jacobian,
        "estimates": asdict(fit.estimates),
        "fixed": fit.fixed,
        "requested": fit.requested_method,
        "seed": fit.seed,
        "clusters": fit.clusters,
        "prediction_method": fit.prediction_method,
    }
    content["formula_version"] = get_formula_version(content["recipe"])
    write_archive(path, "fit", content)
