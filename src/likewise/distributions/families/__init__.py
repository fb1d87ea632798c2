"""Response distributions: each log density once, with its derivatives."""
