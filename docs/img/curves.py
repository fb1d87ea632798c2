"""Draws curves.png, for the README: `python docs/img/curves.py`."""

from pathlib import Path

import matplotlib.pyplot as plt

import likewise as lw
from likewise.report.plots.canvas import create_figure

PERSON, CURVE = 1, 61
train, test = lw.dataset("gestures_train"), lw.dataset("gestures_test")
classifier = lw.CurveClassifier().fit(train, "person")
points = classifier.align(train[train["person"] == PERSON], "person")
table = classifier.compare(test, CURVE).table.sort_values("log_ratio", ascending=False)
maker = test.loc[test["curve"] == CURVE, "person"].iloc[0]

with create_figure(1, 3, (3.7, 2.9)) as (figure, (recorded, aligned, ranking)):
    colours = plt.colormaps["viridis"]([0.05, 0.28, 0.5, 0.68, 0.85])
    for colour, (_, curve) in zip(colours, points.groupby("curve"), strict=True):
        recorded.plot(curve["time"], curve["z"], color=colour, linewidth=1.2)
        aligned.plot(curve["warped_time"], curve["z"], color=colour, linewidth=1.2)
    recorded.set(title=f"Five movements by person {PERSON}", xlabel="time", ylabel="acceleration")
    aligned.set(title="The same, aligned", xlabel="warped time")
    rows = table.index.astype(str)
    ranking.hlines(rows, table["log_ratio"], 0, color="0.8")
    ranking.scatter(
        table["log_ratio"], rows, c=["C3" if k == maker else "0.35" for k in table.index], zorder=2
    )
    ranking.invert_yaxis()
    ranking.set(title=f"A new movement, by person {maker}", ylabel="candidate")
    ranking.set_xlabel("log likelihood ratio")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=120)
