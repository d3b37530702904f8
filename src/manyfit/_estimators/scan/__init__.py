"""A scan: for each predictor g and response y, the test of b in y = Cγ + b·g, for covariates C.

| file | job |
| --- | --- |
| `block.py`, `lazy.py` | one scan of G in memory, and a part for each block of a lazy one |
| `predictors.py`, `responses.py`, `models.py`, `near.py`, `chromosomes.py` | read the arguments |
| `families.py` | which solver fits a pair |
| `tiles.py` | say which pairs are wanted, and cut them into rectangles |
| `collect.py`, `store.py` | share those among threads, and keep all the results or only the hits |
| `pairs.py` | a whole fit of each pair, for any model, and for what a shortcut leaves in doubt |
| `products.py`, `kernel.py`, `gaps.py` | least squares for many pairs from one product |
| `interaction.py`, `interaction_kernel.py` | least squares with a product term |
| `screening.py` | rules out a GLM's pairs that cannot be hits |
| `kinship.py` | least squares with a random effect |
| `permutations.py`, `champions.py` | family-wise p-values |
| `results.py` | the spec and the labels |
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Literal

from ..._checks import check_choice, is_number
from ..._inputs.containers.frames import library_of
from ..._options import Cov
from ..._pipelines.dispatch import is_lazy
from ..._results.resampling.draws import check_draws
from ..._types import DaskCollection, PerRow, Values
from ..families.names import FamilyName, LinkName
from .block import Wanted, scan_block
from .families import choose_model
from .results import ScanFit

if TYPE_CHECKING:
    from ..._pipelines.lazy import LazyFit


def _rows_first(value: Any, dim: Any, may_be_lazy: bool = False) -> Any:
    """An xarray object as a frame or a column, with its labels, unless it may stay lazy."""
    if library_of(value) != "xarray":
        return value
    if dim not in value.dims:
        raise ValueError(
            f"With xarray input, pass dim=, the observations' among {tuple(value.dims)}."
        )
    if hasattr(value, "data_vars"):
        return value.to_dataframe()[list(value.data_vars)]
    if value.ndim > 2:
        raise ValueError(f"A scan takes two dimensions at most; stack some of {value.dims}.")
    value = value.transpose(dim, ...)
    return value if may_be_lazy and is_lazy(value) else value.to_pandas()


def _read_wanted(near: Any, max_pvalue: Any, draws: Any, seed: Any) -> Wanted:
    if max_pvalue is not None and not (is_number(max_pvalue) and 0 <= max_pvalue <= 1):
        raise ValueError(f"max_pvalue is {max_pvalue!r}; pass a probability, or None to keep all.")
    if draws is not None:
        check_draws(draws, seed)
    elif seed != 0:
        raise ValueError("seed= is for the permutations; pass draws= as well.")
    return Wanted(near, max_pvalue, None if draws is None else int(draws), seed)


def scan(
    G: Values | DaskCollection,
    y: Values,
    covariates: Values | tuple[str, Any] | None = None,
    family: FamilyName | Literal["cox"] = "gaussian",
    link: LinkName | None = None,
    *,
    interaction: PerRow | None = None,
    near: tuple[Any, Any, float] | None = None,
    draws: int | None = None,
    seed: int = 0,
    kinship: Values | None = None,
    max_pvalue: float | None = None,
    missing: Literal["drop", "mean", "raise"] = "drop",
    intercept: bool = True,
    weights: PerRow | None = None,
    freq_weights: PerRow | None = None,
    absorb: Any = None,
    cov: Cov | None = None,
    tests: Literal["calibrated", "textbook"] = "calibrated",
    offset: PerRow | None = None,
    event: PerRow | None = None,
    strata: PerRow | None = None,
    entry: PerRow | None = None,
    power: float | None = None,
    firth: bool = False,
    dim: Hashable | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> ScanFit | LazyFit:
    """Test each predictor, one at a time, against each response, beside shared covariates.

    Every result is that of the whole regression of its pair, on the rows that the pair has.

    Parameters
    ----------
    G : (n, m) array, sparse matrix, frame or Dask array
        Any dtype and order, and memory-mapped too. It is read a few columns at a time.
    y : (n,) or (n, k) array, sparse matrix, column or frame
        The responses, or the survival times.
    covariates : (n, c) array or frame, or a pair such as ("~ age + C(site)", frame)
        The regressors that every test also has.
    family, link, offset, power, firth
        As for `glm`. The family may also be "cox".
    event, strata, entry
        As for `cox`.
    interaction : (n,) numbers or two levels, or a column's name, optional
        An exposure e. It joins the covariates, and each pair gets the terms "x", its slope where e
        is 0, and "x:e", which is the one that `top`, `term` and the plots take by default.
    near : (positions_of_G, positions_of_Y, distance), optional
        Test only the pairs whose positions differ by at most the distance. Each side has a number
        for each column, or is (chromosomes, numbers), as a tuple or as a frame with such
        columns as "chrom" and "pos". A column with a missing position is near nothing.
    draws, seed : int, optional
        Permute each response's residuals so many times, for `pvalue_fwer`. It is for least squares
        with classical errors.
    kinship : (n, n) array or frame, optional
        Adds a random effect with this covariance, up to a scale. Its share of each response's
        variance is found by REML without the predictor, and then held for every test. Small
        negative eigenvalues, as gaps in the markers leave, are set to zero.
    max_pvalue : float, optional
        Keep only the pairs whose last term has a p-value this small, in memory that depends on
        those alone.
    missing : {"drop", "mean", "raise"}
        "mean" fills a gap in G with its column's mean. Other gaps still drop their rows.
    cov : optional
        As for `ols`. It is "classical" by default, but "HC3" for an interaction in a model that
        estimates a variance, since that may differ with e.
    intercept, weights, freq_weights, absorb, tests, dim, threads, progress
        As for `ols`. Names are looked up among the covariates.

    Returns
    -------
    ScanFit
        Of shape (m,) or (m, k), with the term "x". A predictor that is constant, or follows from
        the covariates, is `ALIASED`. One that is `SEPARATED` has no coefficient, but has a test and
        a one-sided interval. With `near` or `max_pvalue` the shape is (pairs,), in the order of the
        predictors. `keys` then has each one's predictor and response, and `n_tests` counts all the
        pairs that were tested. `pvalue_fwer` allows for all the tests of the pair's response in
        this call.

    References
    ----------
    Shabalin (2012). Matrix eQTL: ultra fast eQTL analysis via large matrix operations.
    Bioinformatics 28, 1353–1358.

    Kang and others (2010). Variance component model to account for sample structure in genome-wide
    association studies. Nature Genetics 42, 348–354.

    Freedman and Lane (1983). A nonstochastic interpretation of reported significance levels.
    Journal of Business & Economic Statistics 1, 292–298.

    Examples
    --------
    >>> G = np.array([[0, 1, 2, 0, 1, 2], [1, 0, 0, 1, 2, 2]], np.int8).T
    >>> mf.scan(G, [0.1, 1.2, 1.9, 0.0, 0.8, 2.0], max_pvalue=0.01).keys
    array([0])
    >>> mf.scan(G, [0.1, 1.2, 1.9, 0.0, 0.8, 2.0], near=([100, 900], 1000, 250)).keys
    array([1])
    """
    check_choice(missing, "missing", ("drop", "mean", "raise"))
    wanted = _read_wanted(near, max_pvalue, draws, seed)
    keywords = {
        "y": y,
        "covariates": covariates,
        "interaction": interaction,
        "weights": weights,
        "freq_weights": freq_weights,
        "absorb": absorb,
        "offset": offset,
        "event": event,
        "strata": strata,
        "entry": entry,
        "missing": missing,
        "intercept": intercept,
        "tests": tests,
        "threads": threads,
    }
    model = choose_model(family, link, power, firth, kinship, keywords)
    keywords["cov"] = model.default_cov(interaction is not None) if cov is None else cov
    if dim is not None and "xarray" not in map(library_of, [G, *keywords.values()]):
        raise ValueError("dim= names a dimension of xarray input, and there is none.")
    G = _rows_first(G, dim, may_be_lazy=True)
    keywords = {k: _rows_first(v, dim) for k, v in keywords.items()}
    keywords |= {"model": model, "wanted": wanted}
    if not is_lazy(G):
        return scan_block(G, **keywords, progress=progress)
    if draws is not None:
        raise ValueError("draws= needs all of a response's predictors at once; compute G first.")
    from .lazy import scan_lazily

    return scan_lazily(G, keywords)
