"""Selection of the survey wrapper for each kind of model."""

from likewise.data.survey.structure import Survey
from likewise.errors import NotApplicableError
from likewise.inference.model import Model
from likewise.models.formula.model import Regression
from likewise.models.wrappers.model_types import is_custom_model, is_mixed_model, is_survival_model
from likewise.models.wrappers.survey.model import SurveyModel
from likewise.models.wrappers.survey.regression import RowWeightedModel, SurveyRegression
from likewise.numerics.arrays import Array


def build_survey_model(
    base_model: Model,
    survey: Survey,
    rows: Array,
    residual_df: float | None = None,
    jackknife: bool = True,
) -> SurveyModel:
    """Return `base_model` weighted by `survey`, in which its rows have the indices `rows`.

    `jackknife` applies to mixed models only.
    """
    if isinstance(base_model, Regression):
        return SurveyRegression(base_model, survey, rows, residual_df)
    if is_custom_model(base_model):
        from likewise.models.wrappers.survey.custom import CustomSurveyModel

        return CustomSurveyModel(base_model, survey, rows, residual_df)
    if is_survival_model(base_model):
        return RowWeightedModel(base_model, survey, rows, residual_df)
    if is_mixed_model(base_model):
        from likewise.models.wrappers.survey.mixed import MixedSurveyModel

        return MixedSurveyModel(base_model, survey, rows, residual_df, jackknife)
    raise NotApplicableError(
        "A design weights rows, or pairs of rows in a group. It does not apply to fields, "
        "lattices or composite likelihoods. Without the latent term, the design's "
        "errors still allow for clustering."
    )
