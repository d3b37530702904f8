"""From a formula and its controls to one pool of columns, and the subsets that have each.

A term is coded by what the earlier terms leave unspanned: a:C(g) has a column for every level of g,
unless a is in the model. So a control may have other columns in other subsets, and the pool holds
them all.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._inputs.containers.lazy_tables import as_lazy_table
from ..._inputs.formula.coding import FormulaCoding, as_frame
from ..._inputs.formula.columns import Column, lay_out
from ..._inputs.formula.text.parsing import Parsed, parse_text
from ..._inputs.formula.text.parts import split_outside
from ..._inputs.options import Options
from ..._inputs.reading import parse_formula
from .kernel import Rules, mark_columns

FORMULA = -1  # the owner of a term that is no control's


class Pool(NamedTuple):
    """Its columns are in the order that a formula of any subset would give them."""

    owners: np.ndarray  # each column's control, or FORMULA
    rules: Rules
    controls: int

    @property
    def subsets(self) -> int:
        return 1 << self.controls

    @property
    def terms(self) -> np.ndarray:
        """The columns of the formula itself."""
        return np.flatnonzero(self.owners == FORMULA)

    def marks(self, subsets: np.ndarray) -> np.ndarray:
        """Whether each of these subsets has each column."""
        marks = np.empty((len(subsets), len(self.owners)))
        mark_columns(self.rules, np.ascontiguousarray(subsets), marks)
        return marks > 0


def _padded(rows: list[list[int]], padding: int) -> np.ndarray:
    table = np.full((len(rows), max(map(len, rows), default=1)), padding, np.int64)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table


def _signature(conditions: list[int], subset: int) -> int:
    """As `Rules` defines it."""
    return sum(bool(subset & condition) << i for i, condition in enumerate(conditions))


@dataclasses.dataclass
class PooledCoding(FormulaCoding):
    """The formula with all its controls. Its columns are the pool."""

    controls: tuple[str, ...] = ()
    term_owners: tuple[int, ...] = ()
    pool: Pool | None = None  # once the first frame has shown the factors' levels

    def _terms_in(self, subset: int) -> list[int]:
        owners = enumerate(self.term_owners)
        return [term for term, owner in owners if owner == FORMULA or subset >> owner & 1]

    def _spanned(self, term: int) -> set[frozenset[int]]:
        """The products that a term spans: itself, with any of its categorical factors left out."""
        factors = self.terms[term]
        choices = [(k, None) if self.factors[k].spans_intercept else (k,) for k in factors]
        return {frozenset(product) - {None} for product in itertools.product(*choices)}  # type: ignore[misc]

    def _conditions(self, term: int, spanned: list[set]) -> list[int]:
        """The sets of controls that decide a term's coding: those that span a part of it first."""
        conditions = set()
        for product in spanned[term]:
            owners = {self.term_owners[k] for k in range(term) if product in spanned[k]}
            if owners and not owners & {FORMULA, self.term_owners[term]}:
                conditions.add(sum(1 << owner for owner in owners))
        return sorted(conditions)

    def _examples(self, conditions: list[int], least: int) -> dict[int, int]:
        """For each signature that can occur, a subset with it and with the controls in `least`."""
        examples = {_signature(conditions, least): least}
        for control in range(len(self.controls)):
            for subset in list(examples.values()):
                larger = subset | 1 << control
                examples.setdefault(_signature(conditions, larger), larger)
        return examples

    def _columns_in(self, subset: int, term: int, spanned: list[set]) -> list[Column]:
        """A term's. Only the earlier terms that span a part of it have a say."""
        earlier = [k for k in self._terms_in(subset) if k < term and spanned[k] & spanned[term]]
        columns = lay_out(self.factors, [self.terms[k] for k in (*earlier, term)])
        return [column._replace(term=term) for column in columns if column.term == len(earlier)]

    def _refuse_recoding(self, term: int, condition: int) -> ValueError:
        control = self.controls[condition.bit_length() - 1]
        return ValueError(
            f"The control {control!r} changes the columns of {self.term_name(term)}, so that "
            "term's coefficients would mean other things with it and without. Put it in the "
            "formula."
        )

    def _lay_out_columns(self) -> None:
        spanned = [self._spanned(term) for term in range(len(self.terms))]
        self.columns = []
        all_conditions: list[list[int]] = []
        all_accepted: list[list[int]] = []
        for term, owner in enumerate(self.term_owners):
            conditions = self._conditions(term, spanned)
            if conditions and owner == FORMULA:
                raise self._refuse_recoding(term, conditions[0])
            own = 0 if owner == FORMULA else 1 << owner
            conditions.append(own)
            accepted: dict[tuple, list[int]] = {}  # by each column's parts
            for signature, subset in self._examples(conditions, own).items():
                for column in self._columns_in(subset, term, spanned):
                    if (parts := tuple(column.parts)) not in accepted:
                        self.columns.append(column)
                    accepted.setdefault(parts, []).append(signature)
            all_conditions += [conditions] * len(accepted)
            all_accepted += accepted.values()
        owners = np.array([self.term_owners[column.term] for column in self.columns], np.int64)
        rules = Rules(_padded(all_conditions, 0), _padded(all_accepted, -1))
        self.pool = Pool(owners, rules, len(self.controls))

    def without_controls(self, formula: str) -> FormulaCoding:
        """The coding of the formula's own terms."""
        fields = {own.name: getattr(self, own.name) for own in dataclasses.fields(FormulaCoding)}
        terms = [self.terms[term] for term in self._terms_in(0)]
        fields.update(formula=formula, terms=terms, columns=lay_out(self.factors, terms))
        return FormulaCoding(**fields)


def read_controls(controls: Any) -> tuple[str, ...]:
    """Their order numbers the subsets, so a set will not do."""
    is_listed = isinstance(controls, Sequence) or getattr(controls, "ndim", 0) == 1
    if isinstance(controls, str) or not is_listed or not all(isinstance(c, str) for c in controls):
        raise TypeError("controls takes a list of a formula's terms, such as ['age', 'C(region)'].")
    if not len(controls):
        raise ValueError("controls is empty; for the formula alone, use mf.ols.")
    return tuple(map(str, controls))


def _as_terms(controls: Sequence[str], frame: Any) -> list[str]:
    """A column's name stands for that column, whatever signs it holds."""
    if all(control.isidentifier() for control in controls):
        return list(controls)
    lazy = as_lazy_table(frame)
    names = set(as_frame(frame if lazy is None else lazy.empty()).columns)
    return [f"`{control}`" if control in names else control for control in controls]


def _terms_of(control: str, text: str) -> list[frozenset]:
    """Each as the set of its factors."""
    try:
        parsed = parse_text(f"y ~ {text}", ())
    except ValueError as error:
        raise ValueError(f"The control {control!r} is no term of a formula. {error}") from None
    is_plain = parsed == Parsed(parsed.responses, parsed.terms) and () in parsed.terms
    if not is_plain or len(parsed.terms) < 2 or len(split_outside(text, "|")) > 1:
        raise ValueError(
            f"The control {control!r} must be terms to add, such as 'age', 'C(region)' or 'a + b'. "
            "The intercept, offsets and absorbed effects belong in the formula."
        )
    return [frozenset(term) for term in parsed.terms if term]


def _factor_sets(coding: FormulaCoding) -> list[frozenset]:
    pieces = [(factor.text, factor.is_column) for factor in coding.factors]
    return [frozenset(pieces[k] for k in term) for term in coding.terms]


def _owners(
    base: FormulaCoding, controls: Sequence[str], texts: Sequence[str]
) -> dict[frozenset, int]:
    """Of every term."""
    owners = dict.fromkeys(_factor_sets(base), FORMULA)
    responses = [
        frozenset({(base.factors[k].text, base.factors[k].is_column)}) for k in base.responses
    ]
    for number, (control, text) in enumerate(zip(controls, texts, strict=True)):
        for term in _terms_of(control, text):
            if term in responses:
                raise ValueError(f"The control {control!r} has the response; leave it out.")
            if term in owners:
                owner = owners[term]
                place = "the formula" if owner == FORMULA else f"the control {controls[owner]!r}"
                raise ValueError(
                    f"The control {control!r} has {':'.join(sorted(name for name, _ in term))}, "
                    f"which is in {place} too. Name each term once; an interaction alone is a:b."
                )
            owners[term] = number
    return owners


def pooled_coding(
    formula: str, frame: Any, controls: tuple[str, ...], options: Options
) -> PooledCoding:
    base = parse_formula(formula, frame, options)
    texts = _as_terms(controls, frame)
    owners = _owners(base, controls, texts)
    main, *after_bars = split_outside(formula, "|")
    whole = parse_formula(" | ".join([" + ".join([main, *texts]), *after_bars]), frame, options)
    term_owners = tuple(owners[term] for term in _factor_sets(whole))
    return PooledCoding(**vars(whole), controls=controls, term_owners=term_owners)
