"""The rows of the calibration table, from every module here that has some."""

import importlib

_FAMILIES = """
    linear sandwiches glm screens likelihoods mixed resistant curves shapes subsets serial
"""
NULLS = {
    name: null
    for family in _FAMILIES.split()
    for name, null in importlib.import_module(f".{family}", __name__).NULLS.items()
}
