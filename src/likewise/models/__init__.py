"""Models that have no formula of their own. Each returns a model whose `fit()` gives a `Fit`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from likewise.models.applications.extremes.model import max_stable as max_stable
    from likewise.models.applications.extremes.univariate import gev as gev
    from likewise.models.applications.kinship.model import relatives as relatives
    from likewise.models.applications.kinship.model import twins as twins
    from likewise.models.applications.longitudinal.model import marginal as marginal
    from likewise.models.applications.microscopy.detection import find_spots as find_spots
    from likewise.models.applications.microscopy.model import spot_model as spot_model
    from likewise.models.applications.recombination.model import recombination as recombination
    from likewise.models.custom.composite.efficiency import efficiency as efficiency
    from likewise.models.custom.composite.model import composite as composite

# Each is imported on first use. A subpackage of the same name would shadow it.
_HOMES = {
    "composite": "custom.composite.model",
    "efficiency": "custom.composite.efficiency",
    "find_spots": "applications.microscopy.detection",
    "gev": "applications.extremes.univariate",
    "marginal": "applications.longitudinal.model",
    "max_stable": "applications.extremes.model",
    "recombination": "applications.recombination.model",
    "relatives": "applications.kinship.model",
    "spot_model": "applications.microscopy.model",
    "twins": "applications.kinship.model",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'likewise.models' has no attribute {name!r}")
    return getattr(import_module(f"likewise.models.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
