"""Accuracy and calibration of the curve classifier, with its defaults, on four real data sets.

`python -m benchmarks.validation.curves [gestures|vowels|gunpoint|power ...]`. Judge a change to the
model by the cross-validated figures, which come from the training curves alone.
"""

import sys

import pandas as pd
from scipy.stats import binomtest
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_predict

import likewise as lw
from benchmarks.harness import data_file

LABELS = {"gestures": "person", "vowels": "speaker", "gunpoint": "action", "power": "label"}


def validate(name):
    train, test = (pd.read_csv(data_file(f"{name}_{part}.csv")) for part in ("train", "test"))
    classifier = lw.CurveClassifier().fit(train, LABELS[name])
    truth, results = classifier.labels(test, LABELS[name]), classifier.classify(test)
    right = results["prediction"] == truth
    low, high = binomtest(right.sum(), len(right)).proportion_ci(method="wilson")
    return {
        "test accuracy": right.mean(),
        "95% lower": low,
        "95% upper": high,
        "test log loss": log_loss(truth, results.filter(like="p(").to_numpy()),
        "mean stated probability": results["probability"].mean(),
        "share that fit no class": results["fits_no_class"].mean(),
    }


def cross_validate(name):
    train = pd.read_csv(data_file(f"{name}_train.csv"))
    curves = [rows.drop(columns=LABELS[name]) for _, rows in train.groupby("curve")]
    codes, _ = pd.factorize(train.groupby("curve")[LABELS[name]].first(), sort=True)
    stated = cross_val_predict(lw.CurveClassifier(), curves, codes, cv=5, method="predict_proba")
    return {
        "cross-validated accuracy": (stated.argmax(axis=1) == codes).mean(),
        "cross-validated log loss": log_loss(codes, stated),
    }


if __name__ == "__main__":
    for name in sys.argv[1:] or LABELS:
        for figures in validate, cross_validate:
            print(name, pd.Series(figures(name)).round(3).to_string(), sep="\n", flush=True)
