"""Cox regression, and shared frailty with a Weibull or an unspecified baseline hazard."""
