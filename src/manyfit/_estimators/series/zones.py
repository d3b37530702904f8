"""The time zone of a series. Its times are held in UTC, and a fit keeps the zone by its name."""

import datetime
import zoneinfo
from typing import Any

import numpy as np

from ..._engine.runner import Runner
from ..._inputs.containers.frames import narwhals, wrap
from ..._inputs.containers.source import Source
from ..._inputs.keys.zones import _offsets, zone_of

ZoneName = str | int | None  # for a zone that has no name, its offset in seconds


def zone_of_times(source: Source, on: Any) -> datetime.tzinfo | None:
    """`on` is a column or its name."""
    return zone_of(source.resolve(on, "on"))


def name_of_zone(zone: datetime.tzinfo | None) -> ZoneName:
    if zone is None:
        return None
    _, is_from_file, name = getattr(zone, "_filename", "").rpartition("zoneinfo/")  # dateutil's
    name = name if is_from_file else getattr(zone, "key", None) or getattr(zone, "zone", None)
    offset = datetime.datetime(2000, 1, 1, tzinfo=zone).utcoffset() or datetime.timedelta()
    return name or int(offset.total_seconds())


def zone_named(name: ZoneName) -> datetime.tzinfo | None:
    if isinstance(name, str):
        return zoneinfo.ZoneInfo(name)
    return None if name is None else datetime.timezone(datetime.timedelta(seconds=name))


def check_zone(had_zone: bool, zone: datetime.tzinfo | None, times: np.ndarray) -> None:
    """A clock's reading is no instant, so new times must have a zone if the fitted ones had."""
    if had_zone == (zone is not None) or times.dtype.kind != "M" or np.isnat(times).all():
        return
    before, now = ("a", "no") if had_zone else ("no", "a")
    raise TypeError(
        f"The fit's times had {before} time zone, and these have {now} time zone, so they cannot "
        f"be matched. Pass dates with {before} time zone again."
    )


def _offsets_at(runner: Runner, times: np.ndarray, zone: datetime.tzinfo) -> np.ndarray:
    seconds = times.astype("M8[s]").astype(np.int64)
    return _offsets(runner, seconds.ravel(), zone).reshape(times.shape).astype("m8[s]")


def clock_readings(runner: Runner, times: np.ndarray, zone: datetime.tzinfo | None) -> np.ndarray:
    """What the zone's clock shows at these instants."""
    return times if zone is None else times + _offsets_at(runner, times, zone)


def instants(runner: Runner, readings: np.ndarray, zone: datetime.tzinfo | None) -> np.ndarray:
    """When the zone's clock first shows these. A reading that it skips is moved forward."""
    if zone is None:
        return readings
    day_before = _offsets_at(runner, readings - np.timedelta64(1, "D"), zone)
    guess = _offsets_at(runner, readings - day_before, zone)
    return readings - np.minimum(guess, _offsets_at(runner, readings - guess, zone))


def in_zone(table: Any, columns: list[str], name: ZoneName) -> Any:
    """A frame, with these columns of instants in the zone; or in UTC, if that has no name."""
    if name is None:
        return table
    times = narwhals().col(*columns).dt.replace_time_zone("UTC")
    times = times.dt.convert_time_zone(name) if isinstance(name, str) else times
    return wrap(table, "").with_columns(times).to_native()


def as_shown(time: Any, name: ZoneName) -> Any:
    """For a message or a printed table. A time with a zone is text, which ends with its offset."""
    if name is None or np.isnat(time):
        return time
    instant = time.astype("M8[us]").item().replace(tzinfo=datetime.UTC)
    local = instant.astimezone(zone_named(name))
    return local.isoformat(timespec="auto" if local.second or local.microsecond else "minutes")
