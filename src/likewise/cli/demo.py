"""`likewise demo`."""

from likewise.cli import options as shared
from likewise.cli.workers import Jobs, with_scheduler
from likewise.data.outputs import check_output_paths

#: The test curve whose comparison is printed.
_COMPARED_CURVE_ID = 61
_QUESTION = "Which of ten people made this hand movement?"
_INTRODUCTION = {
    "Data": "acceleration curves; each person gave 5 for training and 5 for testing",
    "Model": "a person's mean curve, randomly warped in time, plus correlated noise",
    "Method": "compare the ten likelihoods, each integrated over the unknown warp",
}


@with_scheduler
def demo(
    plot: shared.Plot = None, jobs: Jobs = 1, json: shared.Json = False, seed: shared.Seed = 0
) -> None:
    """Tell which of ten people made each of 50 recorded hand movements, from five of each."""
    from likewise.cli.curve_report import CurveReport
    from likewise.data.embedded import dataset
    from likewise.models.applications.curves.classifier import CurveClassifier
    from likewise.report.summary import Summary

    shared.check_plot(plot)
    check_output_paths({"--plot": plot}, [])
    train, test = dataset("gestures_train"), dataset("gestures_test")
    classifier = CurveClassifier(seed=seed, n_jobs=jobs).fit(train, "person")
    report = CurveReport.compute(classifier, test, "person", _COMPARED_CURVE_ID, "auto")
    if json:
        report.show_json()
    else:
        shared.show_summaries([Summary(_QUESTION, _INTRODUCTION), *report.summarize()])
    if plot is not None:
        shared.save_plot(classifier.plot(train, "person"), plot)
