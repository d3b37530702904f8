"""Times manyfit beside its baselines, in one process and on the same data.

python benchmarks/compare.py              every job
python benchmarks/compare.py stack roll   jobs whose names match one of these patterns
"""

import argparse
import re
import sys
import time
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.jobs import JOBS

_SETTLE = 0.15  # seconds for a peer's spinning threads to go to sleep


def best_times(runs, rounds):
    """Rounds alternate between the runs, so that a busy spell slows all of them alike."""
    best = dict.fromkeys(runs, float("inf"))
    for run in runs.values():
        run()
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(_SETTLE)
            times, began = [], time.perf_counter()
            # The first run after a pause may pay for memory that the system has taken back.
            while (spent := time.perf_counter() - began) < 0.25 or (len(times) < 3 and spent < 3):
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], *times)
    return best


def three_digits(value):
    return f"{float(f'{value:.3g}'):,g}"


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{three_digits(seconds * scale)} {unit}"


def report(name, rounds):
    case = JOBS[name]()
    peers = {peer: run for baseline in case.baselines for peer, run in baseline.runs.items()}
    times = best_times({"manyfit": case.ours} | peers, rounds)
    for baseline in case.baselines:
        peer = min(baseline.runs, key=times.get)
        theirs = times[peer] * baseline.scale
        ratio, target = theirs / times["manyfit"], baseline.target
        verdict = "" if target is None else f"{three_digits(target)}×{' missed' * (ratio < target)}"
        cells = (
            name,
            duration(times["manyfit"]),
            peer,
            duration(theirs),
            f"{three_digits(ratio)}×",
            verdict,
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=[""], help="regular expressions")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--list", action="store_true", help="only print the jobs' names")
    arguments = parser.parse_args()
    names = [name for name in JOBS if any(re.search(p, name) for p in arguments.patterns)]
    if arguments.list or not names:
        print("\n".join(names or JOBS))
        sys.exit(None if names else "No job matches; these are the names.")
    warnings.showwarning = lambda *_, **__: None  # some peers reset the filters
    print("| job | manyfit | baseline | its time | ratio | target |\n" + "| --- " * 6 + "|")
    for name in names:
        try:
            report(name, arguments.rounds)
        except ModuleNotFoundError as error:
            print(f"| {name} | skipped: needs {error.name} | | | | |")


if __name__ == "__main__":
    main()
