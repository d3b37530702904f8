"""Builds the manual: ``sphinx-build --fail-on-warning docs build/manual``."""

import re

import manyfit

project = "manyfit"
release = manyfit.__version__
extensions = ["myst_parser", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
templates_path = ["_templates"]

myst_heading_anchors = 3
default_role = "code"
smartquotes = False  # quotes in prose are mostly those of Python's strings

autosummary_ignore_module_all = False
autodoc_typehints = "none"  # the docstrings say in words what each argument may be
autodoc_member_order = "groupwise"
napoleon_google_docstring = False
napoleon_use_param = napoleon_use_rtype = False  # those words are no names to link
napoleon_custom_sections = [("Attributes", "params_style")]
toc_object_entries = False

html_theme = "furo"
html_title = f"manyfit {release}"
html_show_copyright = False
html_copy_source = False


def keep_signs(app, what, name, documented, options, lines):
    """Shapes such as (*batch, n) and norms such as |b| are maths, not markup."""
    for number, line in enumerate(lines):
        if line.startswith(">>>"):
            return
        lines[number] = re.sub(r"(`+.*?`+)|[*|]", lambda sign: sign[1] or "\\" + sign[0], line)


def setup(app):
    app.connect("autodoc-process-docstring", keep_signs, priority=400)  # before napoleon's markup
