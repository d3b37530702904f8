"""Finds the chromosomes in a side of `near=`, and matches those of G with those of y."""

import re
from typing import Any

import numpy as np

from ..._engine.runner import Runner
from ..._inputs.keys.columns import concatenate_columns
from ..._inputs.keys.groups import find_groups, key_array, plain_keys, take

_CHROMOSOME = re.compile(r"chr|contig|scaffold|seq_?(name|id)", re.IGNORECASE)
_POSITION = re.compile(r"pos|start|tss|coord|(?<![a-z])(bp|cm|end)(?![a-z])", re.IGNORECASE)
_PLINK_CODES = {"23": "x", "24": "y", "25": "xy", "26": "mt", "m": "mt"}
_NAMED = 5  # the chromosomes that a message lists


def chromosome_and_position(frame: Any, name: str) -> list:
    """A frame's two columns in that order, told apart by their names or else by their dtypes."""
    columns = list(frame.columns)
    if not any(isinstance(column, str) for column in columns):
        return columns
    clues = (
        [not _POSITION.search(str(column)) for column in columns],
        [bool(_CHROMOSOME.search(str(column))) for column in columns],
        [not frame[column].dtype.is_numeric() for column in columns],
    )
    for first_is_chromosome, second_is_chromosome in clues:
        if first_is_chromosome != second_is_chromosome:
            return columns if first_is_chromosome else columns[::-1]
    raise ValueError(
        f"{name} has the columns {columns[0]!r} and {columns[1]!r}, which do not say which is the "
        "chromosome. Name them 'chrom' and 'pos', or pass a tuple of (chromosomes, positions)."
    )


def _example(chromosomes: Any) -> Any:
    """The first that is not null, if there is one."""
    values, null = key_array(chromosomes)
    known = values if null is None else values[~null]
    return next(iter(known[:1].tolist()), None)


def _usual_spelling(chromosome: Any) -> str:
    bare = str(chromosome).strip().lower().removeprefix("chr").lstrip("0")
    return _PLINK_CODES.get(bare, bare)


def _judge_unshared(only_in_G: list, only_in_y: list) -> str | None:
    """One side may well cover less of the genome. If each lacks some, their names may differ."""
    spellings = {_usual_spelling(own): own for own in only_in_G if isinstance(own, str)}
    for theirs in only_in_y:
        if (ours := spellings.get(_usual_spelling(theirs))) is not None:
            raise ValueError(
                f"near= has the chromosome {ours!r} only for G, and {theirs!r} only for y. Give "
                "them one name; or if they do differ, replace either by None."
            )
    if not (only_in_G and only_in_y):
        return None
    return (
        f"near= has chromosomes such as {only_in_G[:_NAMED]} only for G, and {only_in_y[:_NAMED]} "
        "only for y, so their columns are in no pair. If some are the same, give them one name."
    )


def number_chromosomes(of_predictors: Any, of_responses: Any) -> tuple[list, str | None]:
    """Each side's numbers, with −1 for a null; and any warning."""
    ours = _example(of_predictors)
    theirs = _example(of_responses)
    examples = f"such as {ours!r} for G, the predictors, and {theirs!r} for y, the responses"
    if None not in (ours, theirs) and isinstance(ours, str) != isinstance(theirs, str):
        raise TypeError(
            f"near= has chromosomes as both text and numbers: {examples}. Make both sides text, "
            "with the same names."
        )
    both = concatenate_columns([of_predictors, of_responses], "near's chromosome")
    groups = find_groups(Runner(), [both])
    distinct = take(both, groups.rows)
    codes = groups.codes()
    if (null := key_array(distinct)[1]) is not None:
        codes = np.where(null[codes], -1, codes)
    split = np.split(codes, [len(of_predictors)])
    in_G, in_y = (np.isin(np.arange(len(groups)), own) for own in split)
    if all(map(len, split)) and not (in_G & in_y).any():
        raise ValueError(f"G and y share no chromosome: near= has {examples}.")
    names = plain_keys(distinct)
    return split, _judge_unshared(names[in_G & ~in_y].tolist(), names[in_y & ~in_G].tolist())
