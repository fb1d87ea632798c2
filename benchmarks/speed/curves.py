"""The curve classifier: a first run of the demo, and how its cost grows."""

import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

import likewise as lw
from benchmarks.harness import Row, process_seconds, run, seconds


def gestures():
    command = [Path(sys.executable).with_name("likewise"), "demo"]
    with tempfile.TemporaryDirectory() as empty, patch.dict(os.environ, NUMBA_CACHE_DIR=empty):
        first, later = (process_seconds(command, repeat=1).seconds for _ in range(2))
    note = f"compilation included; {later:.1f} s on later runs"
    return Row("Train on and classify the gestures, whole process", first, target=30, note=note)


def _seconds(classes, points):
    """To train on five curves of each class, and to classify forty."""
    rng = np.random.default_rng(0)
    shapes = rng.normal(size=(classes, 6))

    def curve(label):
        times = np.linspace(0, 1, points) ** rng.uniform(0.8, 1.25)
        mean = np.sin(np.pi * np.outer(times, np.arange(1, 7))) @ shapes[label]
        return mean + 0.1 * rng.normal(size=points)

    labels = np.arange(classes).repeat(5)
    train, test = [curve(k) for k in labels], [curve(k % classes) for k in range(40)]
    fitting, classifier = seconds(lambda: lw.CurveClassifier().fit(train, labels), repeat=1)
    return fitting, seconds(lambda: classifier.predict(test), repeat=2).seconds


def growth():
    _seconds(2, 20)  # Compiles.
    base, rows = _seconds(5, 100), []
    for what, size in ("classes", (40, 100)), ("points", (5, 800)):
        fitting, classifying = _seconds(*size)
        note = f"{classifying / base[1]:.1f} times as long; training {fitting / base[0]:.1f} times"
        rows.append(Row(f"Classify 40 curves with 8 times the {what}", classifying, note=note))
    return rows


if __name__ == "__main__":
    run(gestures, growth)
