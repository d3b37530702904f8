"""Writes the table at the end of choosing.md, from the estimators' specs."""

import inspect
from pathlib import Path

import manyfit as mf
from manyfit._spec import SPECS

PAGE, HEAD = Path(__file__).with_name("choosing.md"), "| function |"
COLUMNS = {
    "`intercept`": lambda spec: spec.takes("intercept"),
    "`weights`": lambda spec: spec.takes("weights"),
    "`cov`": lambda spec: spec.takes("cov"),
    "`absorb`": lambda spec: spec.takes("absorb"),
    "`Decay`, `Nearest`": lambda spec: spec.kernels,
    "streams": lambda spec: spec.streams,
    "p-values": lambda spec: "pvalue" in spec.statistics or spec.output("pvalue"),
}


def own_results(returned):
    classes = returned.__mro__[: returned.__mro__.index(mf.Fit)]
    members = {key: member for own in classes[::-1] for key, member in vars(own).items()}
    return [
        key + "()" * callable(member)
        for key, member in members.items()
        if not hasattr(mf.Fit, key) and key[0] != "_"
    ]


def table():
    rows = [["function", *COLUMNS, "its own results"], ["---"] * (len(COLUMNS) + 2)]
    for name, spec in sorted(SPECS.items()):
        if "by" in inspect.signature(getattr(mf, name)).parameters and spec.takes("window"):
            own = own_results(spec.returns or mf.Fit)
            marks = ["yes" if takes(spec) else "" for takes in COLUMNS.values()]
            rows.append([f"`{name}`", *marks, ", ".join(f"`{item}`" for item in own)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEAD)[0] + table())
