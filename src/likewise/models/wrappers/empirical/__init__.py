"""Models stated by estimating equations, and fitted by empirical likelihood."""
