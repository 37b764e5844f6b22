"""Sphinx's settings. `make docs` builds the manual into build/manual."""

project = "Dubito"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = project
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_default_options = {"members": True}
default_role = "literal"
napoleon_use_ivar = True
