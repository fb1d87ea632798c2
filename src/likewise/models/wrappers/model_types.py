"""Type tests that import a model's module only if the model can be of that type.

A regression or a Cox model under a survey design must not import JAX.
"""

from typing import TYPE_CHECKING, TypeGuard

from likewise.inference.model import Model

if TYPE_CHECKING:
    from likewise.models.custom.model import NumPyroModel
    from likewise.models.formula.mixed.model import MixedModel
    from likewise.models.formula.survival.model import SurvivalModel


def is_custom_model(model: Model) -> TypeGuard[NumPyroModel]:
    """Return whether `model` is a NumPyro or JAX model with a full (not composite) likelihood."""
    if model.function is None:
        return False
    from likewise.models.custom.model import NumPyroModel

    return type(model) is NumPyroModel


def is_mixed_model(model: Model) -> TypeGuard[MixedModel]:
    """Return whether `model` is a formula model with grouping or autoregressive terms."""
    from likewise.models.formula.mixed.model import MixedModel

    return isinstance(model, MixedModel)


def is_survival_model(model: Model) -> TypeGuard[SurvivalModel]:
    """Return whether `model` is a Cox or shared frailty model."""
    from likewise.models.formula.survival.model import SurvivalModel

    return isinstance(model, SurvivalModel)
