"""Every example runs, and the docs say what the code does."""

import doctest
import importlib.util
import inspect
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, quiet
from test_conformance import BATCHED, estimate
from test_conformance import rows as some_rows

import manyfit as mf
from docs import layouts
from manyfit._inputs.options import Keywords
from manyfit._results.empirical_bayes.pooling import Pooled
from manyfit._results.estimates.estimate import Estimate
from manyfit._results.estimates.means import AdjustedMeans, PairedMeans
from manyfit._results.inference.anova import Anova
from manyfit._results.inference.diagnostics import Diagnostics
from manyfit._results.inference.hypotheses import Test
from manyfit._results.resampling.bootstrap import Bootstrap
from manyfit._results.resampling.manova import Manova
from manyfit._results.resampling.permutation import PermutationTest
from manyfit._results.rows.prediction import Prediction
from manyfit._results.side_by_side import SideBySide
from manyfit._results.term import Term
from manyfit._spec import SPECS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = {
    page.stem: "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)) for page in PAGES
}


@pytest.mark.parametrize("page", [name for name, code in EXAMPLES.items() if code])
def test_a_pages_code_runs_in_a_process_of_its_own(page, tmp_path):
    """As a reader runs it, with nothing that another page or test has imported."""
    script = tmp_path / f"{page}_page.py"
    script.write_text(EXAMPLES[page])
    assert "manyfit as mf" in EXAMPLES[page]
    done = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", script.name],
        cwd=tmp_path,
        env=os.environ | {"MPLBACKEND": "agg"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]


RECORDS = (
    *(Anova, Bootstrap, Diagnostics, Estimate, Manova, PermutationTest, Pooled, Prediction),
    *(AdjustedMeans, PairedMeans, SideBySide, Term, Test),
)


def public_objects():
    """The functions, classes and methods that a user reaches, by name."""
    found = {name: getattr(mf, name) for name in mf.__all__ if name != "FitWarning"}
    found |= {f"plot.{name}": getattr(mf.plot, name) for name in mf.plot.__all__}
    for kind in (*filter(inspect.isclass, found.values()), *RECORDS):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if not name.startswith("_") and method.__module__.startswith("manyfit."):
                found[method.__qualname__] = method
    if importlib.util.find_spec("sklearn"):
        for name in "LinearRegression", "GroupedRegression":
            found[f"sklearn.{name}"] = getattr(mf.sklearn, name)
    if importlib.util.find_spec("dask"):
        from manyfit._pipelines.dask.lazy import DaskFit

        found["LazyFit.to_xarray"] = DaskFit.to_xarray
    return found


PUBLIC = public_objects()


@pytest.mark.parametrize("name", [name for name in PUBLIC if ">>>" in (PUBLIC[name].__doc__ or "")])
def test_docstring_examples(name, tmp_path, monkeypatch):
    doc = PUBLIC[name].__doc__
    for word, module in {"dask": "dask.dataframe", "xarray": "xarray"}.items():
        if word in doc:
            pytest.importorskip(module)
    if "mf.plot." in doc:
        pytest.importorskip("matplotlib").use("agg")
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(doc, {"mf": mf, "np": np}, name, None, 0)
    failed = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example).failed
    if "mf.plot." in doc:
        sys.modules["matplotlib.pyplot"].close("all")
    assert not failed


def test_help_opens_with_a_signature_that_can_be_read():
    assert str(inspect.signature(mf.ols)).startswith("(X, y=None, *, intercept=True, weights=None")
    for name, function in PUBLIC.items():
        if hasattr(function, "spec") or name.startswith(("Fit.", "RowMethods.", "Resampling.")):
            assert len(str(inspect.signature(function))) < 500, name


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_table_of_layouts_is_current_and_leads_to_every_estimator():
    questions, table = layouts.PAGE.read_text().split("## What each takes")
    assert table.endswith(layouts.table()), "run docs/layouts.py"
    assert {name for name in SPECS if f"`{name}`" not in questions} <= {
        "gradient_descent",
        "linregress",
    }


@quiet
@pytest.mark.parametrize("spec", BATCHED, ids=lambda spec: spec.name)
def test_each_estimator_takes_what_the_table_says(spec):
    options = {"intercept": False}, {"cov": "HC1"}, {"window": mf.Decay(9)}
    for option, takes in zip(
        options, (spec.takes("intercept"), spec.takes("cov"), spec.kernels), strict=True
    ):
        if takes:
            assert estimate(spec, *some_rows(0), **option).nobs.max() > 0
        else:
            with pytest.raises((TypeError, ValueError), match="takes"):
                estimate(spec, *some_rows(0), **option)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_an_example_and_names_each_parameter(name):
    public = PUBLIC[name]
    prose, _, examples = (public.__doc__ or "").partition("Examples\n")
    if inspect.isclass(public) and mf.Fit in public.__mro__[1:]:  # its estimator has the example
        assert "`mf." in prose
        return
    assert ">>>" in examples
    if public in (
        mf.Best,
        mf.Estimate,
        mf.Fit,
        mf.LazyFit,
        mf.Scores,
        mf.Status,
    ):  # a user never makes one
        return
    parameters = list(inspect.signature(public).parameters)
    if hasattr(public, "spec") and public is not mf.ols:  # it may refer to the shared options
        parameters = [own for own in parameters if own not in Keywords.__annotations__]
    if parameters[:1] in (["self"], ["fit"]):  # a method's object
        parameters = parameters[1:]
    assert not [own for own in parameters if not re.search(rf"\b{own}\b", prose)]
