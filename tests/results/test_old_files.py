"""What an earlier release saved opens whole, and gives the answers that it gave then."""

import json
from pathlib import Path

import numpy as np
import pytest
from saved_cases import CASES, answers, code_of
from support import quiet

import manyfit as mf
from manyfit._spec import SPECS

FOLDERS = sorted((Path(__file__).parents[1] / "fixtures").glob("format*"))
RECORDED = {folder: json.loads((folder / "answers.json").read_text()) for folder in FOLDERS}
FILES = [folder / f"{name}.mf" for folder, cases in RECORDED.items() for name in cases]


@quiet
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_an_old_file_answers_as_it_did_and_can_be_saved_again(path, tmp_path):
    model = code_of(path.stem)
    opened = mf.load(path, **model)
    opened.save(tmp_path / "again.mf")
    for saved in opened, mf.load(tmp_path / "again.mf", **model):
        found = answers(saved, CASES[path.stem])
        for name, expected in RECORDED[path.parent][path.stem].items():
            if name in ("terms", "keys", "responses"):
                assert found[name] == expected
            elif name == "pvalue" and "stat" in found:  # one test for each fit
                np.testing.assert_allclose(found[name], expected, 1e-7)
            elif name in ("tstat", "pvalue", "log_pvalue", "conf_int"):  # only of estimable terms
                kept = np.array(found["estimable"], bool)
                np.testing.assert_allclose(
                    np.array(found[name])[kept], np.array(expected)[kept], 1e-7, 1e-12, err_msg=name
                )
            else:
                np.testing.assert_allclose(found[name], expected, 1e-7, 1e-12, err_msg=name)


def test_every_estimator_has_a_saved_fit():
    opened = [mf.load(path, **code_of(path.stem)) for path in FILES]
    fits = [own for own in opened if isinstance(own, mf.Fit)]
    unsaved = SPECS.keys() - {fit._statistics.description.estimator for fit in fits}
    assert unsaved == set()


def inference(fit):
    if hasattr(fit, "stat"):
        return np.array([fit.stat, fit.pvalue])
    limits = np.moveaxis(fit.conf_int(), -1, 0) if hasattr(fit, "stderr") else []
    return np.array(
        [np.ravel(own) for own in (fit.coef, getattr(fit, "pvalue", fit.coef), *limits)]
    )


# Their errors or tests have changed since they were saved.
NOT_JOINED = "gam gam_counts heckman mixed_counts multivariate_probit polychoric polyserial".split()


@quiet
@pytest.mark.parametrize(
    "name", [name for name in RECORDED[FOLDERS[1]] if "accumulator" not in name]
)
def test_an_old_fit_joins_a_new_one_and_both_keep_their_answers(name):
    old, new = mf.load(FOLDERS[1] / f"{name}.mf", **code_of(name)), CASES[name].make()
    for parts in [old, new], [new, old]:
        if name in NOT_JOINED:
            with pytest.raises(ValueError, match="cannot be joined"):
                mf.concat(parts)
            continue
        whole, *each = map(inference, (mf.concat(parts), *parts))
        np.testing.assert_allclose(whole, np.hstack(each), 1e-9)
