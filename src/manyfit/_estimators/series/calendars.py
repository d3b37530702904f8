"""The calendars that a series of dates may keep. A day is a count since 1 January 1970.

A calendar numbers its periods, and has a *detail* that tells its kinds apart, such as the weekdays
on which a shop is open.
"""

import dataclasses
from typing import Any

import numpy as np

from .runs import Runs

SLACK = 0.3  # of a period: a time may be so far from its own, as when a holiday moves it
UNSUITED = -1  # the detail of a series that cannot keep a calendar
_MEAN_MONTH = 365.25 / 12
_EPOCH_WEEKDAY = 3  # 1 January 1970 was a Thursday
_DAY_BITS = 5  # hold a day of the month
_MONDAY_TO_FRIDAY = 0b0011111
_LONGEST_WEEKEND = 5  # days from one row to the next
# Other weekdays count as closed only in a series that has lacked them for so many days, and has so
# many of the rest. Chance gaps then seldom pass for them.
_DAYS_OF_EVIDENCE = 28
_FULL_SHARE = 0.8
_LENGTH_BITS = 24


def _convert(counts: np.ndarray, source: str, target: str) -> np.ndarray:
    """Between NumPy's units of dates. That is slow, so many counts look theirs up."""
    least = counts.min(initial=np.iinfo(np.int64).max)
    if counts.size and counts.max() - least < counts.size // 2:
        return _convert(np.arange(least, counts.max() + 1), source, target)[counts - least]
    return counts.astype(f"M8[{source}]").astype(f"M8[{target}]").astype(np.int64)


def _places_in_month(days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The days of its month that are before each, and those after."""
    months = _convert(days, "D", "M")
    return days - _convert(months, "M", "D"), _convert(months + 1, "M", "D") - 1 - days


def _weekdays(days: np.ndarray) -> np.ndarray:
    """Monday is 0."""
    return (days + _EPOCH_WEEKDAY) % 7


class Calendar:
    """Every day. The arrays of `numbers`, `days` and `slack` broadcast together."""

    shortest: float = 1  # days between two rows
    longest_step: float = np.inf  # periods that a series may take at a time

    def details(self, days: np.ndarray, runs: Runs) -> np.ndarray:
        """For each series, that which suits it best."""
        return np.zeros(len(runs), np.int64)

    def numbers(self, days: np.ndarray, details: np.ndarray) -> np.ndarray:
        """Of the periods that are nearest to these days."""
        return days

    def days(self, numbers: np.ndarray, details: np.ndarray) -> np.ndarray:
        """Of the periods that have these numbers."""
        return numbers

    def slack(self, details: np.ndarray) -> Any:
        """The days by which a row may miss its period."""
        return 0


class Composites(Calendar):
    """A satellite's, of 8 or 16 days, which start afresh each year."""

    shortest = 5
    longest_step = 2
    _DAYS = 8
    _IN_A_YEAR = 46

    def numbers(self, days: np.ndarray, details: np.ndarray) -> np.ndarray:
        years = _convert(days, "D", "Y")
        return years * self._IN_A_YEAR + (days - _convert(years, "Y", "D")) // self._DAYS

    def days(self, numbers: np.ndarray, details: np.ndarray) -> np.ndarray:
        years, place = np.divmod(numbers, self._IN_A_YEAR)
        return _convert(years, "Y", "D") + self._DAYS * place


class Weekdays(Calendar):
    """Some days of each week. The detail has a bit for each of those, from Monday's."""

    _IS_OPEN = np.arange(1 << 7)[:, None] >> np.arange(7) & 1
    _OPEN_SO_FAR = _IS_OPEN.cumsum(axis=1)
    _OPEN_FIRST = np.argsort(1 - _IS_OPEN, axis=1, kind="stable")

    def details(self, days: np.ndarray, runs: Runs) -> np.ndarray:
        seen = runs.reduce(np.bitwise_or, 1 << _weekdays(days))
        span = days[runs.lasts] - days[runs.firsts] + 1
        in_a_week = self._OPEN_SO_FAR[seen, -1]
        is_full = runs.lengths >= _FULL_SHARE * span * in_a_week / 7
        is_evident = is_full & (span >= _DAYS_OF_EVIDENCE) & (in_a_week < 7)
        skips_weekend = (seen & ~_MONDAY_TO_FRIDAY == 0) & (span > 7 - _weekdays(days[runs.firsts]))
        details = np.select([is_evident, skips_weekend], [seen, _MONDAY_TO_FRIDAY], UNSUITED)
        return np.where(runs.shortest(days) <= _LONGEST_WEEKEND, details, UNSUITED)

    def numbers(self, days: np.ndarray, details: np.ndarray) -> np.ndarray:
        weeks, weekdays = np.divmod(days + _EPOCH_WEEKDAY, 7)
        return weeks * self._OPEN_SO_FAR[details, -1] + self._OPEN_SO_FAR[details, weekdays] - 1

    def days(self, numbers: np.ndarray, details: np.ndarray) -> np.ndarray:
        weeks, place = np.divmod(numbers, self._OPEN_SO_FAR[details, -1])
        return 7 * weeks + self._OPEN_FIRST[details, place] - _EPOCH_WEEKDAY


class Spaced(Calendar):
    """Every so many days, which most rows keep to. The detail has the first, above that number."""

    shortest = 3

    def details(self, days: np.ndarray, runs: Runs) -> np.ndarray:
        length = runs.mode(runs.distances(days)).clip(1, (1 << _LENGTH_BITS) - 1)
        phases = days % runs.spread(length)
        phase = runs.mode(phases)
        is_kept = 2 * runs.count(phases == runs.spread(phase)) >= runs.lengths
        return np.where(is_kept, phase << _LENGTH_BITS | length, UNSUITED)

    def numbers(self, days: np.ndarray, details: np.ndarray) -> np.ndarray:
        phase, length = np.divmod(details, 1 << _LENGTH_BITS)
        return (days - phase + length // 2) // length

    def days(self, numbers: np.ndarray, details: np.ndarray) -> np.ndarray:
        phase, length = np.divmod(details, 1 << _LENGTH_BITS)
        return phase + numbers * length

    def slack(self, details: np.ndarray) -> Any:
        return SLACK * (details % (1 << _LENGTH_BITS))


@dataclasses.dataclass
class MonthDays(Calendar):
    """Some days of each month. The detail lists them from 0, and a short month takes its last."""

    parts: int = 1  # their number
    roll: int = 0  # a day in a weekend moves to Friday if it is −1, and to Monday if it is 1

    def __post_init__(self) -> None:
        self._length = _MEAN_MONTH / self.parts
        self.shortest = (1 - 2 * SLACK) * self._length

    def _rolled(self, days: np.ndarray) -> np.ndarray:
        if not self.roll:
            return days
        weekdays = _weekdays(days)
        return days + np.where(weekdays < 5, 0, (7 if self.roll > 0 else 4) - weekdays)

    def _votes(self, days: np.ndarray, runs: Runs) -> np.ndarray:
        """(series, 31): the rows that each day of the month would give."""
        votes = np.zeros((len(runs), 31), np.int64)
        for shift in range(3 if self.roll else 1):
            due = days - self.roll * shift
            gives_row = self._rolled(due) == days
            before, after = _places_in_month(due)
            votes += runs.tally(before, 31, gives_row & (after > 0))
            votes += runs.tally(before, 31, gives_row & (after == 0)).cumsum(axis=1)
        return votes

    def details(self, days: np.ndarray, runs: Runs) -> np.ndarray:
        """Of days that have equal votes, the month's last comes first, and then the earliest."""
        choices = np.roll(np.arange(31), 1)
        votes = self._votes(days, runs)[:, choices]
        chosen = []
        for _ in range(self.parts):
            chosen.append(choices[votes.argmax(axis=1)])
            apart = np.abs(choices - chosen[-1][:, None])
            votes[np.minimum(apart, 31 - apart) < self._length / 2] = -1
        return np.sort(chosen, axis=0).T @ (1 << _DAY_BITS * np.arange(self.parts))

    def _day(self, details: np.ndarray, part: Any) -> np.ndarray:
        return details >> _DAY_BITS * part & (1 << _DAY_BITS) - 1

    def numbers(self, days: np.ndarray, details: np.ndarray) -> np.ndarray:
        months = _convert(days, "D", "M")
        place = days - _convert(months, "M", "D")
        due = [self._day(details, part) for part in range(self.parts)]
        numbers = months * self.parts - 1
        earlier = [due[-1] - _MEAN_MONTH, *due]
        for before, after in zip(earlier, [*due, due[0] + _MEAN_MONTH], strict=True):
            numbers += 2 * place > before + after
        return numbers

    def days(self, numbers: np.ndarray, details: np.ndarray) -> np.ndarray:
        months, part = np.divmod(numbers, self.parts)
        due = _convert(months, "M", "D") + self._day(details, part)
        return self._rolled(np.minimum(due, _convert(months + 1, "M", "D") - 1))

    def slack(self, details: np.ndarray) -> Any:
        return SLACK * self._length


class WeekOfMonth(Calendar):
    """Such as each third Friday. The detail is 7 × the week from 0, plus the weekday."""

    shortest = (1 - 2 * SLACK) * _MEAN_MONTH
    _LAST = 4  # as a week

    def details(self, days: np.ndarray, runs: Runs) -> np.ndarray:
        before, after = _places_in_month(days)
        weekdays = _weekdays(days)
        size = 7 * (self._LAST + 1)
        votes = runs.tally(before // 7 * 7 + weekdays, size, before < 7 * self._LAST)
        return (votes + runs.tally(7 * self._LAST + weekdays, size, after < 7)).argmax(axis=1)

    def numbers(self, days: np.ndarray, details: np.ndarray) -> np.ndarray:
        from_mid_month = np.minimum(details // 7 * 7, 24) + 3 - 15
        return _convert(days - from_mid_month, "D", "M")

    def days(self, numbers: np.ndarray, details: np.ndarray) -> np.ndarray:
        week, weekday = np.divmod(details, 7)
        last_week = _convert(numbers + 1, "M", "D") - 7
        earliest = np.where(week == self._LAST, last_week, _convert(numbers, "M", "D") + 7 * week)
        return earliest + (weekday - _weekdays(earliest)) % 7

    def slack(self, details: np.ndarray) -> Any:
        return SLACK * _MEAN_MONTH


# A saved clock has its kind's number. Of calendars that suit a series equally, the first is taken.
NO_CLOCK = 0
EVEN = 1  # it counts in the times' own unit
LOCAL = 14  # the same, on the clock of their zone
CALENDARS: dict[int, Calendar] = {
    5: MonthDays(),
    4: Composites(),
    3: Weekdays(),
    2: Calendar(),
    6: MonthDays(roll=-1),
    7: MonthDays(roll=1),
    8: WeekOfMonth(),
    9: Spaced(),
    10: MonthDays(2),
    11: MonthDays(2, roll=-1),
    12: MonthDays(2, roll=1),
    13: MonthDays(3),
}
KINDS = 1 << 8  # a calendar's code is its kind, plus its detail times this
