import sys

import pytest
from fuzz import ROWS
from support import ROOT, run_python

import manyfit as mf


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_nonsense_always_gets_a_clear_error():
    script = str(ROOT / "tests/inputs/fuzz.py")
    assert not run_python(f"import runpy; runpy.run_path({script!r}, run_name='__main__')", 600)


@pytest.mark.parametrize(
    ("right", "limit"),
    [
        ("a + " * 30_000 + "b", "100,000 is the most"),
        ("(" * 41 + "a" + ")" * 41, "40 deep"),
        ("(a + b)**20", "50,000 terms"),
    ],
    ids=["long", "deep", "wide"],
)
def test_an_absurd_formula_is_refused_at_a_stated_limit(right, limit):
    with pytest.raises(ValueError, match=limit):
        mf.ols(f"y ~ {right}", ROWS)


def test_a_message_has_no_terminal_codes():
    with pytest.raises(ValueError, match="Missing operator") as caught:
        mf.ols("y ~ a b", ROWS)
    assert "\x1b" not in str(caught.value)
