"""Stata files."""

import io
from collections import Counter
from collections.abc import Mapping

import pandas as pd
from pandas.io.stata import StataReader

from likewise.data.readers.cells import Cells


def read_stata(content: bytes) -> Cells:
    """Read a variable with value labels as an ordered categorical, and keep its numbers too."""
    with StataReader(io.BytesIO(content), convert_categoricals=False) as reader:
        table, label_sets = reader.read(), reader.value_labels()
        # pandas has no public map from variables to their sets of value labels.
        set_names = reader._lbllist
    stored_numbers = {}
    for position, (name, set_name) in enumerate(zip(list(table), set_names, strict=True)):
        values = table[name]
        if values.dtype.kind == "O":
            table[name] = values.mask(values == "")
        elif set_name in label_sets and values.dtype.kind in "iuf":
            stored_numbers[position] = values
            table[name] = _apply_value_labels(values, label_sets[set_name])
    return Cells(table, stored_numbers=stored_numbers)


def _apply_value_labels(values: pd.Series, labels: Mapping[int, str]) -> pd.Categorical:
    """An unlabelled value stays a number, and a repeated label is followed by its value."""
    codes, distinct = pd.factorize(values, sort=True)
    categories = [labels.get(value, value) for value in distinct.tolist()]
    counts = Counter(categories)
    categories = [
        category if counts[category] == 1 else f"{category} ({int(value)})"
        for category, value in zip(categories, distinct, strict=True)
    ]
    return pd.Categorical.from_codes(codes, categories, ordered=True)
