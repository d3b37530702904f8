"""A formula's text as responses and terms, refusing what would silently mean something else."""

import functools
import re
from typing import Any, NamedTuple

from ...._extras import require
from .limits import TOO_DEEP, check_expansion, check_text, quoted
from .parts import is_one_sided, split_formula, split_outside
from .random import RandomText, split_random

_Piece = tuple[str, bool]  # its text, and whether that is a column's name rather than code
_ABSENT = "_y "  # stands for the response of a one-sided formula
_INSTEAD = {  # for functions that other packages' formulas have
    "factor": "Write C(x)",
    "ns": "Write cr(x, df=4, constraints='center') for a natural spline",
    "s": "Write bs(x, df=5) for a spline",
    "lead": "Write lag(x, -1)",
    "shift": "Write lag(x)",
    "ifelse": "Write np.where(condition, a, b)",
    "mean": "Write x.mean(), or center(x)",
    "cbind": "For several responses write y1 + y2 ~ x; for successes, fit their share, with the "
    "trials as weights=",
}


class Parsed(NamedTuple):
    responses: tuple[_Piece, ...]
    terms: tuple[tuple[_Piece, ...], ...]  # by degree; the intercept has no factors
    offsets: tuple[_Piece, ...] = ()
    effects: tuple[str, ...] = ()
    endogenous: int = 0  # the number of terms that are, which come just before the instruments
    instruments: int = 0  # the number of terms that are, which come last
    random: tuple[tuple[RandomText, tuple[tuple[_Piece, ...], ...]], ...] = ()  # with its terms


def _refuse(formula: str, sign: str, meaning: str, example: str) -> ValueError:
    return ValueError(
        f"In the formula {quoted(formula)}, {sign} {meaning}. For arithmetic, wrap the expression "
        f"in I(...), as in I({example})."
    )


def unknown_function(name: str, term: str) -> ValueError:
    advice = _INSTEAD.get(name, "Define it where the formula is used, or compute a column first")
    return ValueError(f"The formula's term {term} calls {name}, which is not defined. {advice}.")


def _spell(token: Any) -> str:
    needs_quotes = token.kind.value == "name" and not token.token.isidentifier()
    return f"`{token.token}`" if needs_quotes else token.token


def _expands(tokens: list, end: int) -> bool:
    """Whether the bracket that closes at `end` holds a sum, whose power means interactions."""
    depth = 0
    for token in reversed(tokens[: end + 1]):
        if token.kind.value == "context":
            depth += 1 if token.token in ")]" else -1
        if depth == 0:
            return token is tokens[end] and token.token == "."
        if token.token in ("+", ".") and token.kind.value != "name":
            return True
    return False


def _check_sign(formula: str, tokens: list, k: int, tilde: int) -> None:
    """The operator at place k must not be one that was meant as arithmetic."""
    sign = tokens[k].token
    example = " ".join(map(_spell, tokens[max(k - 1, 0) : k + 2]))
    if k < tilde and sign != "+":
        response = " ".join(map(_spell, tokens[:tilde]))
        raise _refuse(formula, sign, "is not arithmetic on the response", response)
    if "~" in sign and k != tilde:
        raise ValueError(f"The formula {quoted(formula)} has more than one ~; write it as 'y ~ x'.")
    if sign in ("**", "^") and not _expands(tokens, k - 1):
        power = example.replace("^", "**")
        raise _refuse(formula, sign, "asks for interactions, not a power", power)
    after = tokens[k + 1 : k + 2]
    if sign == "-" and after and after[0].kind.value in ("name", "python"):
        if not any(token.token in (after[0].token, ".") for token in tokens[tilde:k]):
            raise _refuse(formula, sign, "removes a term, and does not subtract", example)
    beside_number = any(t.kind.value == "value" and t.token != "." for t in (tokens[k - 1], *after))
    if sign in ("*", "/", ":") and beside_number:
        raise _refuse(formula, sign, "combines terms, not numbers", example.replace(":", "*"))


def _check_operators(formula: str, dot: int) -> None:
    tokens = list(require("formulaic.parser.algos.tokenize", "frames").tokenize(formula))
    check_expansion(tokens, dot)
    signs = {k: token.token for k, token in enumerate(tokens) if token.kind.value == "operator"}
    tilde = next((k for k, sign in signs.items() if "~" in sign), 0)
    if not tilde:
        raise ValueError(f"The formula {quoted(formula)} has no response; write it as 'y ~ x'.")
    if any("|" in sign for sign in signs.values()):
        raise ValueError(
            f"The formula {quoted(formula)} has a | inside another term. Write a random term on "
            "its own, as in y ~ x + (1 | g). For 'or', write I(a | b)."
        )
    for k in signs:
        _check_sign(formula, tokens, k, tilde)


def _factors(term: Any) -> tuple[_Piece, ...]:
    named = [factor for factor in term.factors if factor.eval_method.value != "literal"]
    return tuple((factor.expr, factor.eval_method.value == "lookup") for factor in named)


def _sides(formula: str, available: tuple[str, ...]) -> list[list[tuple[_Piece, ...]]]:
    formulaic = require("formulaic", "frames")
    try:
        _check_operators(formula, len(available))
        parsed = formulaic.Formula(
            formula, _context={"__formulaic_variables_available__": available}
        )
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        cause = re.sub(r"\x1b\[[\d;]*m", "", str(error))  # without its terminal colours
        raise ValueError(f"The formula {quoted(formula)} cannot be read: {cause:.999}") from None
    except (RecursionError, MemoryError):  # the second is how Python's parser gives up
        raise ValueError(f"The formula {quoted(formula)} cannot be read: {TOO_DEEP}.") from None
    return [list(map(_factors, side)) for side in (parsed.lhs, parsed.rhs)]


def _terms_of(right_side: str) -> list[tuple[_Piece, ...]]:
    return _sides(f"y ~ {right_side}", ())[1]


def _is_offset(piece: _Piece) -> bool:
    text, is_column = piece
    return not is_column and text.startswith("offset(") and text.endswith(")")


def _instrumented(text: str, terms: list) -> tuple[list, list]:
    """The endogenous terms and the excluded instruments."""
    left = split_outside(text, "~")[0]
    right = text.partition("~")[2]
    endogenous = [term for term in _terms_of(left or "1") if term]
    instruments = [term for term in _terms_of(right) if term]
    if both := [term for term in endogenous if term in terms + instruments]:
        name = ":".join(piece for piece, _ in both[0])
        raise ValueError(f"{name} is endogenous, so it cannot be exogenous or an instrument too.")
    return endogenous, [term for term in instruments if term not in terms]


@functools.lru_cache(256)
def parse_text(formula: str, available: tuple[str, ...]) -> Parsed:
    """`available` are the columns that a dot stands for."""
    check_text(formula, "The formula")
    fixed, random = split_random(formula)
    main, effects, instrumented = split_formula(fixed)
    after_bars = fixed[len(main) :]  # a dot does not stand for the columns that are named there
    named = set(re.findall(r"`([^`]*)`", after_bars) + re.findall(r"\w+", after_bars))
    named |= {key for term in random for key in term.keys}
    stand_in = _ABSENT if is_one_sided(main) else ""
    left, terms = _sides(stand_in + main, tuple(name for name in available if name not in named))
    responses = () if stand_in else tuple(factor for term in left for factor in term)
    if not responses and not stand_in:
        raise ValueError(f"The formula {quoted(formula)} has no response; write it as 'y ~ x'.")
    offsets = [term for term in terms if any(map(_is_offset, term))]
    if any(len(term) > 1 for term in offsets):
        raise ValueError(
            f"In the formula {quoted(formula)}, an offset cannot be part of an interaction."
        )
    terms = [term for term in terms if term not in offsets]
    endogenous, instruments = _instrumented(instrumented, terms) if instrumented else ([], [])
    return Parsed(
        responses=responses,
        terms=(*terms, *endogenous, *instruments),
        offsets=tuple(("I" + text.removeprefix("offset"), False) for ((text, _),) in offsets),
        effects=effects,
        endogenous=len(endogenous),
        instruments=len(instruments),
        random=tuple((term, tuple(_terms_of(term.terms))) for term in random),
    )


@functools.lru_cache(256)
def full_rank_structure(terms: tuple[tuple[int, ...], ...], spanning: frozenset[int]) -> tuple:
    """For each term, the products that code it: tuples of (factor, whether it loses a level).

    Formulaic decides this from two made-up rows, in which the `spanning` factors are categorical.
    """
    if not spanning:
        return tuple((tuple((factor, False) for factor in term),) for term in terms)
    formulaic = require("formulaic", "frames")
    pandas = require("pandas", "frames")
    columns = {
        f"f{k}": pandas.Categorical(["a", "b"]) if k in spanning else [1.0, 2.0]
        for term in terms
        for k in term
    }
    text = " + ".join(["0", *(":".join(f"f{k}" for k in term) or "1" for term in terms)])
    spec = (
        formulaic.Formula(text, _ordering="none")
        .get_model_matrix(pandas.DataFrame(columns))
        .model_spec
    )
    return tuple(
        tuple(
            tuple((int(f.factor.expr[1:]), f.reduced) for f in scoped.factors)
            for scoped in row.scoped_terms
        )
        for row in spec.structure
    )


def parse_second(formula: str) -> Parsed:
    parsed = parse_text(formula, ())
    if len(parsed.responses) != 1 or parsed != Parsed(parsed.responses, parsed.terms):
        raise ValueError(f"The formula {quoted(formula)} must be of the plain form 'yes ~ a + b'.")
    return parsed
