"""A scan of predictors that are in memory: all of G, or one block of a lazy one."""

from typing import Any, NamedTuple

import numpy as np

from ..._engine.machine import check_memory
from ..._engine.tables import Tables
from ..._inputs.containers.frames import check_indexes, is_tabular, library_of
from ..._kernels.batch.results import STATUS_BITS
from ..._results.description import Description
from ..._results.finish import TROUBLE, in_part
from ..._results.fit import Fit
from ..._results.trouble import warn_of_trouble
from ..._warnings import warn
from .collect import Scan
from .families import Model
from .models import has_shortcut, read_model
from .near import read_nearness
from .permutations import family_wise
from .predictors import Predictors
from .results import FWER, PERMUTED_AMONG, describe_listed, describe_pairs
from .tiles import AllPairs, NearbyPairs

_HIT_BYTES = 250


class Wanted(NamedTuple):
    """Which pairs are tested and kept, and how often their responses are permuted."""

    near: Any
    max_pvalue: float | None
    draws: int | None
    seed: int


class Share(NamedTuple):
    """The place of a block of predictors in a lazy G."""

    mark: list[int]  # the fingerprint of all of G, which ends with its number of columns
    names: np.ndarray | None = None  # of all its columns, if it has labels
    rows: Any = None  # then also a frame with the labels of its rows
    first: int = 0
    is_trial: bool = False  # it runs once, in the caller's process, so it is the one to warn


def _tiling(near: Any, G: Predictors, responses: Any, share: Share | None) -> AllPairs:
    if near is None:
        return AllPairs(G.count, responses.count)
    count = G.count if share is None else share.mark[1]
    names = G.names if share is None else share.names
    of_responses = responses.sample.source.responses
    nearness = read_nearness(near, (count, responses.count), (names, of_responses))
    if nearness.doubt and (share is None or share.is_trial):
        warn(nearness.doubt)
    if share is not None:
        nearness = nearness.of_predictors(share.first, G.count)
    return NearbyPairs(nearness.windows())


def _report(tables: Tables, description: Description, status: np.ndarray, advice: str) -> None:
    if in_part.get():
        tables.outputs[TROUBLE] = tables.status()
    else:
        warn_of_trouble(description, status, advice)


def _run(scan: Scan, description: Description, wanted: Wanted, listing: Any) -> Fit:
    """`listing` describes some of the pairs, from their predictors and responses."""
    count = scan.tiling.count
    if wanted.max_pvalue is None:
        tables = scan.everything()
        if wanted.near is not None:
            description = listing(*scan.tiling.numbers(), None)
        responses = None if wanted.draws is None else scan.tiling.numbers()[1]
        status = tables.status() if tables.seen & STATUS_BITS else np.zeros(0)
        _report(tables, description, status, "See fit.status.")
    else:
        expected = int(wanted.max_pvalue * count)
        advice = f"The {expected:,} hits of chance alone (pass a smaller max_pvalue=)"
        check_memory(_HIT_BYTES * expected, advice)
        tables, predictors, responses, status = scan.hits(wanted.max_pvalue)
        each = description.replace(
            shape=status.shape, response_axes=0, labels=description.labels[:1]
        )
        _report(tables, each, status, "Each stands for a predictor's tests.")
        description = listing(predictors, responses, count)
    if wanted.draws is not None and responses is not None:
        tables.outputs[FWER.name] = family_wise(scan, tables, responses, wanted.draws, wanted.seed)
    return Fit(tables, description, scan.sample.options.threads)


def scan_block(
    G: Any, model: Model, wanted: Wanted, share: Share | None = None, **keywords: Any
) -> Any:
    """The keywords are the arguments that go with the rows, and the shared options."""
    predictors = Predictors(G, keywords["missing"], share.first if share else 0)
    whole = read_model(model, predictors.rows, keywords)
    responses = whole.responses
    labelled = ("G", share.rows if share else G), ("kinship", model.kinship)
    check_indexes([*responses.sample.source.indexed, *labelled])
    partials = has_shortcut(model, whole)
    if wanted.draws is not None and not (partials and whole.terms == 1) and predictors.rows:
        raise ValueError(
            "draws= permutes the residuals of least squares, which must be alike. So it takes no "
            "family, offset, interaction, kinship, absorb, freq_weights or cov."
        )
    description = describe_pairs(whole, predictors.names, predictors.count)
    description.library = description.library or (library_of(G) if is_tabular(G) else None)
    if wanted.draws is not None and wanted.near is None:
        description.memory[PERMUTED_AMONG] = predictors.fingerprint()
    tiling = _tiling(wanted.near, predictors, responses, share)

    def listing(i: np.ndarray, j: np.ndarray, tests: int | None) -> Description:
        marks = [share.mark if share else predictors.fingerprint(), responses.fingerprint()]
        return describe_listed(description, i + share.first if share else i, j, marks, tests)

    return _run(
        Scan(predictors, whole, tiling, description, partials), description, wanted, listing
    )
