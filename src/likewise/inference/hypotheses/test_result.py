"""The result of a test."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

from likewise.numerics.reference_distributions import compute_t_tail
from likewise.report.summary import Reportable, Summary, format_value

Alternative = Literal["two-sided", "greater", "less"]
ALTERNATIVES: tuple[Alternative, ...] = get_args(Alternative)


@dataclass(frozen=True, repr=False)
class Test(Reportable):
    """The result of a hypothesis test.

    `signed_root` is defined for one constraint, and is positive if the estimate exceeds the null.
    """

    __test__ = False

    #: The name of the statistic, such as "Likelihood ratio".
    name: str
    statistic: float
    df: float
    pvalue: float
    #: The name of the reference distribution.
    reference: str
    signed_root: float | None = None
    #: The Monte Carlo error of the p-value.
    pvalue_se: float = 0.0
    #: Method-specific results, which are also readable as attributes.
    details: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    null: str = ""
    method: str = ""
    alternative: str = "two-sided"
    status: str = "ok"

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["details"][name]
        except KeyError:
            raise AttributeError(name) from None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> Summary:
        facts: dict[str, object] = {
            "Statistic": format_value(self.statistic),
            "df": f"{self.df:.4g}",
        }
        if self.signed_root is not None:
            facts["Signed root"] = format_value(self.signed_root)
        error = (
            f" (Monte Carlo error {format_value(self.pvalue_se, 2)})"
            if self.pvalue_se > 1e-6
            else ""
        )
        facts["p-value"] = f"{format_value(self.pvalue)}, {self.alternative}{error}"
        facts["Referred to"] = self.reference
        if self.status != "ok":
            facts["Status"] = self.status
        return Summary(f"{self.name} test of {self.null}", facts, notes=self.notes)


def compute_root_pvalue(root: float, alternative: str, residual_df: float) -> float:
    """Return the p-value of a signed root with a normal or Student t distribution."""
    if alternative == "two-sided":
        return 2 * compute_t_tail(abs(root), residual_df)
    return compute_t_tail(root if alternative == "greater" else -root, residual_df)
