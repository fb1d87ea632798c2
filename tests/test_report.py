from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import likewise as lw

MARKUP_LABEL = "<script>alert(1)</script><img src=x onerror=a()>$\\frac{"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def fit():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"<b>y": rng.normal(size=40), "g": ["!", MARKUP_LABEL] * 20})
    data.loc[3, "<b>y"] = np.nan
    return lw.fit("`<b>y` ~ g", data)


def test_report_is_self_contained_and_escapes_user_text(fit, tmp_path):
    fit.report(tmp_path / "fit.html")
    page = Page(tmp_path / "fit.html")
    for expected in (
        MARKUP_LABEL,
        "`<b>y` ~ g",
        f"{fit.loglik:.3f}",
        "Dropped 1",
        "Quantile residuals",
    ):
        assert expected in page.text
    assert not {"script", "b", "link"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 4
    assert all(source.startswith("data:image/png") for source in sources)


def test_a_comparison_has_a_report_too(fit, tmp_path):
    lw.compare({MARKUP_LABEL: fit, "flat": fit.holding("g")}).report(tmp_path / "both.html")
    page = Page(tmp_path / "both.html")
    assert MARKUP_LABEL in page.text
    assert [tag for tag, _ in page.tags if tag in ("img", "script")] == ["img"]


def test_missing_output_directory_is_reported(fit, tmp_path):
    with pytest.raises(lw.DataError, match="Cannot write"):
        fit.report(tmp_path / "absent" / "fit.html")
