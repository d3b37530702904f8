"""Every example runs, and the docs say what the code does."""

import doctest
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
from support import ROOT, problem, quiet

import manyfit as mf

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = {
    page.stem: "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)) for page in PAGES
}


@quiet
@pytest.mark.parametrize("page", [name for name, code in EXAMPLES.items() if code])
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    scope = {"__name__": "__main__"}
    exec(compile(EXAMPLES[page], page, "exec"), scope)
    plt.close("all")
    assert "mf" in scope


@pytest.mark.parametrize(
    "name", [name for name in mf.__all__ if ">>>" in getattr(mf, name).__doc__]
)
def test_docstring_examples(name):
    example = doctest.DocTestParser().get_doctest(
        getattr(mf, name).__doc__, {"mf": mf, "np": np}, name, None, 0
    )
    assert not doctest.DocTestRunner().run(example).failed


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@quiet
def test_the_table_of_estimators():
    rows = re.findall(
        r"^\| `(\w+)`((?: \| (?:yes|no)){4})", (ROOT / "docs/reference.md").read_text(), re.M
    )
    options = [{"intercept": False}, {"cov": "HC1"}, {"window": 12}, {"window": mf.Decay(9)}]
    X, y = problem(0, 20, 1)
    own = {
        "polynomial": {"degree": 2},
        "gls": {"ar1": 0.2},
        "iv": {"endog": X**3, "instruments": np.sin(X)},
        "curve_fit": {"model": lambda x, a: a * x},
        "mixed": {"groups": np.arange(20) % 4},
        "gee": {"groups": np.arange(20) % 4},
        "mixed_curve": {"model": lambda x, a: a * x, "groups": np.arange(20) % 4},
    }
    assert len(rows) == 15
    for name, cells in rows:
        given = {
            "x" if name in ("polynomial", "curve_fit", "mixed_curve", "isotonic") else "X": X[:, 0],
            "y": y,
            **own.get(name, {}),
        }
        for cell, option in zip(cells.split(" | ")[1:], options, strict=True):
            if cell == "yes":
                assert np.isfinite(getattr(mf, name)(**given, **option).coef[-1]).all()
            else:
                with pytest.raises((TypeError, ValueError), match="takes"):
                    getattr(mf, name)(**given, **option)
