"""Imports point one way."""

import ast
from pathlib import Path

import manyfit

LAYERS = ["_kernels", "_engine", "_inputs", "_results", "_pipelines", "_estimators"]


def test_no_layer_imports_a_higher_one():
    for level, layer in enumerate(LAYERS):
        for path in (Path(manyfit.__file__).parent / layer).glob("*.py"):
            imports = [
                node
                for node in ast.walk(ast.parse(path.read_text()))
                if isinstance(node, ast.ImportFrom)
            ]
            reached = {(node.module or "").partition(".")[0] for node in imports if node.level == 2}
            assert not reached & set(LAYERS[level:]), path
