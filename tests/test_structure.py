"""Imports point one way, folders stay small, and shared code names no estimator."""

import ast
import collections
import graphlib
from pathlib import Path

import manyfit
from manyfit._jit.cache import imported_files, reached_files
from manyfit._jit.decorators import ENTRIES
from manyfit._spec import LEAST_SQUARES, SPECS

PACKAGE = Path(manyfit.__file__).parent
LAYERS = ["_jit", "_kernels", "_engine", "_inputs", "_results", "_pipelines", "_estimators"]
FILES = sorted(PACKAGE.rglob("*.py"))


def layer(path):
    top = path.relative_to(PACKAGE).parts[0]
    return LAYERS.index(top) if top in LAYERS else None


SHARED = [path for path in FILES if layer(path) not in (None, len(LAYERS) - 1)]


def test_no_layer_imports_a_higher_one():
    for path in SHARED:
        assert max((layer(other) or 0 for other in imported_files(path)), default=0) <= layer(
            path
        ), path


def test_there_is_no_import_circle():
    graph = {path: imported_files(path) for path in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_folders_stay_small():
    counts = collections.Counter(path.parent for path in SHARED if path.stem != "__init__")
    assert max(counts.values()) <= 16, counts.most_common(1)


def test_shared_code_names_no_estimator():
    for path in (path for path in SHARED if path.stem != "migrations"):
        compared = [
            part.value
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Compare | ast.Dict)
            for part in ast.walk(node)
            if isinstance(part, ast.Constant)
        ]
        assert not SPECS.keys() & {*compared} - {LEAST_SQUARES.name, "var"}, path  # a variance


def test_a_shared_class_or_constant_has_one_meaning():
    names = collections.Counter()
    for node in (node for path in SHARED for node in ast.parse(path.read_text()).body):
        targets = [part for target in getattr(node, "targets", ()) for part in ast.walk(target)]
        names.update(part.id for part in targets if isinstance(part, ast.Name))
        names.update([node.name] if isinstance(node, ast.ClassDef) else [])
    assert not [name for name, count in names.items() if count > 1 and name[0] != "_"]


def test_a_kernels_cache_key_covers_only_kernels():
    for entry in ENTRIES:
        own = entry.file
        for path in reached_files(own):
            assert layer(path) in (0, 1) or path.parent == own.parent, (own, path)
