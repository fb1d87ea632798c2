"""The small real data sets that the demo and the manual use."""

from pathlib import Path
from typing import Literal, get_args

import pandas as pd

from likewise.errors import DataError, format_unknown_name

DatasetName = Literal[
    "cbpp",
    "gestures_test",
    "gestures_train",
    "kidney",
    "leuk",
    "meuse",
    "nhanes_chol",
    "ohio_wheeze",
    "salamander_mating",
    "sleepstudy",
    "swiss_rainfall",
    "toenail",
    "twin_bmi_women",
]

_DATA_DIRECTORY = Path(__file__).with_name("sets")


def dataset(name: DatasetName) -> pd.DataFrame:
    """Load an embedded data set.

    `likewise/data/sets/CREDITS.md` gives the source and licence of each.

    Parameters
    ----------
    name
        One of:

        - `"cbpp"`: bovine pleuropneumonia cases by herd.
        - `"gestures_train"`, `"gestures_test"`: acceleration curves of a pick-up movement.
        - `"kidney"`: catheter infection times.
        - `"leuk"`: survival times of leukaemia patients.
        - `"meuse"`: topsoil zinc in the Meuse flood plain.
        - `"nhanes_chol"`: high cholesterol in a national survey.
        - `"ohio_wheeze"`: wheeze in 537 children at four ages.
        - `"salamander_mating"`: mating success in three crossed experiments.
        - `"sleepstudy"`: reaction times under sleep restriction.
        - `"swiss_rainfall"`: summer maximum daily rainfall at 79 sites.
        - `"toenail"`: a trial of treatments for toenail infection.
        - `"twin_bmi_women"`: body mass index of female twins.

    Returns
    -------
    pandas.DataFrame
        A new copy of the data set.

    Raises
    ------
    DataError
        If `name` is not listed above.

    Examples
    --------
    >>> import likewise as lw
    >>> lw.dataset("sleepstudy").shape
    (180, 3)
    """
    names = get_args(DatasetName)
    if name not in names:
        raise DataError(format_unknown_name("data set", name, names))
    return pd.read_csv(_DATA_DIRECTORY / f"{name}.csv")
