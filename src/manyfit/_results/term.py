"""Fits narrowed to one term."""

from typing import Any

import numpy as np

from . import display, tables
from .selection import term_number

_PER_TERM = {
    *("coef", "stderr", "tstat", "pvalue", "log_pvalue", "df_terms", "estimable", "vif"),
    "standardized_coef",
}


class Term:
    """What `Fit.term` returns: the same fits, whose per-term statistics have no axis of terms.

    Anything else is that of the whole fits.
    """

    def __init__(self, whole: Any, term: str | int | None) -> None:
        self._whole = whole
        self._number = term_number(whole._statistics.description, term)
        self.terms = (whole.terms[self._number],)

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self).get("_whole"), name)  # while it is unpickled, there is none
        k = vars(self).get("_number")
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "cov":
            return value[..., k, k][()]
        output = self._whole._statistics.description.spec.output(name)
        per_term = name in _PER_TERM if output is None else output.per == "term"
        return value[..., k][()] if per_term else value

    def __dir__(self) -> list[str]:
        return dir(self._whole)

    def __len__(self) -> int:
        return len(self._whole)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "Term":
        return Term(self._whole[index], self._number)

    def _or_this(self, term: str | int | None) -> str | int:
        return self._number if term is None else term

    def group(self, key: Any) -> "Term":
        """As `Fit.group`: the fits of this `key`, still narrowed to the term.

        Examples
        --------
        >>> slope = mf.ols([0, 1, 2, 0, 1, 2], [1, 3, 2, 5, 4, 7], by=list("aaabbb")).term()
        >>> print(slope.group("a").coef.round(3))
        0.5
        """
        return Term(self._whole.group(key), self._number)

    def term(self, term: str | int | None = None) -> "Term":
        """As `Fit.term`: the same fits narrowed to another `term`, by default to this one.

        Examples
        --------
        >>> mf.ols([0, 1, 2], [1, 3, 2]).term().term("intercept").terms
        ('intercept',)
        """
        return Term(self._whole, self._or_this(term))

    def top(self, n: int = 10, term: str | int | None = None) -> Any:
        """As `Fit.top`: a table of the `n` least p-values for a `term`, by default this one.

        Examples
        --------
        >>> slope = mf.ols([0, 1, 2, 0, 1, 2], [1, 3, 2, 5, 4, 7], by=list("aaabbb")).term()
        >>> slope.top(1)[["term", "coef", "pvalue"]].round(3)
          term  coef  pvalue
        0   x1   1.0   0.546
        """
        return self._whole.top(n, self._or_this(term))

    def shrink(self, term: str | int | None = None) -> Any:
        """As `Fit.shrink`: the `Pooled` estimates of a `term`, by default this one.

        Examples
        --------
        >>> y = np.random.default_rng(0).normal(size=(10, 50))
        >>> mf.ols(np.arange(10), y).term().shrink().estimate.shape
        (50,)
        """
        return self._whole.shrink(self._or_this(term))

    def moderate(self, *arguments: Any, **options: Any) -> "Term":
        """`Fit.moderate` with these `arguments` and `options`, still narrowed to the term.

        Examples
        --------
        >>> y = np.random.default_rng(0).normal(size=(10, 50))
        >>> mf.ols(np.arange(10), y).term().moderate().pvalue.shape
        (50,)
        """
        return Term(self._whole.moderate(*arguments, **options), self._number)

    def bootstrap(self, *arguments: Any, **options: Any) -> Any:
        """`Fit.bootstrap` with these `arguments` and `options`, with no axis of terms.

        Examples
        --------
        >>> x, y = np.arange(10), np.random.default_rng(0).normal(size=(10, 3))
        >>> mf.ols(x, y).term().bootstrap(x, y, draws=99).stderr.shape
        (3,)
        """
        return self._whole.bootstrap(*arguments, **options)._of_term(self._number)

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """The term's intervals at this confidence `level`, as (*shape, 2).

        Examples
        --------
        >>> mf.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).term().conf_int().round(2)
        array([0.3 , 1.76])
        """
        return self._whole.conf_int(level)[..., self._number, :]

    def tidy(self, level: float = 0.95) -> Any:
        """The term's rows of `Fit.tidy`, with intervals at this confidence `level`.

        Examples
        --------
        >>> mf.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).term().tidy().round(2)
          term  coef  stderr  tstat  pvalue  lower  upper  estimable
        0   x1  1.03    0.26   3.92    0.02    0.3   1.76       True
        """
        return tables.tidy(self._statistics, level, slice(self._number, self._number + 1))

    def to_xarray(self, level: float = 0.95) -> Any:
        """`Fit.to_xarray` at this confidence `level`, with no dimension of terms.

        Examples
        --------
        >>> mf.ols([0, 1, 2], [1, 3, 2]).term().to_xarray()["coef"].dims
        ()
        """
        whole = self._whole.to_xarray(level)
        return whole.isel({whole["coef"].dims[-1]: self._number})

    def summary(self) -> str:
        """`Fit.summary`, with only this term's rows.

        Examples
        --------
        >>> "intercept" in mf.ols([0, 1, 2], [1, 3, 2]).term().summary()
        False
        """
        return display.summary(self._statistics, self._number)

    def _repr_html_(self) -> str:
        return display.as_html(self._statistics, self._number)

    def __repr__(self) -> str:
        return f"<Term {self.terms[0]!r} of {self._whole!r}>"
