"""Suggestions for an unknown name: a synonym from another package, or a close spelling."""

import re
from collections.abc import Sequence

_SEPARATORS = re.compile(r"[\s._-]")

#: Other packages' names for the same thing, without separators and in lower case.
_SYNONYMS = {
    "gaussian": ("normal",),
    "binomial": ("bernoulli", "binary", "logistic"),
    "negative_binomial": ("nbinom2", "nb2", "negbin", "negbinomial", "nb"),
    "ordinal": ("cumulative", "polr", "clm"),
    "cox": ("coxph",),
    "logit": ("logistic",),
    "inverse": ("reciprocal",),
    "squared-exponential": ("gaussian", "rbf"),
    "seed": ("randomstate", "randomseed"),
    "n_jobs": ("ncores", "cores", "ncpus", "jobs"),
    "psu": ("id", "ids", "cluster"),
    "probabilities": ("probs",),
    "replicates": ("repweights", "nsim", "nboot"),
    "zero_inflation": ("ziformula",),
    "dispersion": ("dispformula",),
    "level": ("conflevel",),
}
#: Established names that are one edit from, or a prefix of, the name of something different.
_DISTINCT_NAMES = {
    *("loglog", "clogit", "mlogit", "ologit", "oprobit", "log", "exp", "gam", "gee", "gev", "gpd"),
    *("aicc", "waic", "qaic", "caic", "dic", "qic", "bca", "ml", "reml", "cov", "cor", "normal"),
    *("logb", "sinc", "logistic", "ordered", "power", "inversegaussian"),
}


def suggest_name(name: str, choices: Sequence[str]) -> str | None:
    """Return the one choice that `name` is a synonym, a misspelling or a prefix of, or None."""
    key = _normalize(name)
    keys = {choice: _normalize(choice) for choice in choices}
    matches = [choice for choice in choices if keys[choice] == key]
    matches = matches or [choice for choice in choices if key in _SYNONYMS.get(choice, ())]
    if matches or key in _DISTINCT_NAMES:
        return matches[0] if len(matches) == 1 else None
    # Names that differ in a number, such as ar1 and ar2, are different things.
    digits = re.findall(r"\d+", key)
    candidates = [choice for choice in choices if re.findall(r"\d+", keys[choice]) == digits]
    for max_edits in (1, 2) if len(key) >= 8 else (1,):
        if matches := [c for c in candidates if _is_misspelling(key, keys[c], max_edits)]:
            break
    if not matches and len(key) >= 2:
        matches = [choice for choice in choices if keys[choice].startswith(key)]
    return matches[0] if len(matches) == 1 else None


def _normalize(name: str) -> str:
    return _SEPARATORS.sub("", name.casefold())


def _is_misspelling(name: str, choice: str, max_edits: int) -> bool:
    if min(len(name), len(choice)) <= 2:
        # Any two such short names are close, so only a repeated or swapped letter counts.
        return set(name) == set(choice)
    return _is_within_edits(name, choice, max_edits)


def _is_within_edits(left: str, right: str, max_edits: int) -> bool:
    """Return whether at most `max_edits` edits turn `left` into `right`.

    An edit inserts, deletes or replaces a character, or swaps two adjacent ones.
    """
    if left == right or not max_edits or abs(len(left) - len(right)) > max_edits:
        return left == right
    pairs = enumerate(zip(left, right, strict=False))
    index = next((k for k, (a, b) in pairs if a != b), min(len(left), len(right)))
    left, right = left[index:], right[index:]
    remainders = [(left[1:], right), (left, right[1:]), (left[1:], right[1:])]
    if left[:2] == right[1::-1]:
        remainders.append((left[2:], right[2:]))
    return any(_is_within_edits(*pair, max_edits - 1) for pair in remainders)
