"""Sphinx's settings. `make docs` builds the manual into build/manual."""

from dubito.methods.base import Method, all_methods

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


def list_methods(app, page, source):
    """Give each method in the registry an entry in the reference, without its internal members."""
    internal = ", ".join([*vars(Method), "from_moments", "around", "checks_of"])
    entries = (
        f".. autoclass:: {m.__name__}\n   :exclude-members: {internal}" for m in all_methods()
    )
    source[0] = source[0].replace(".. every method in the registry", "\n".join(entries))


def setup(app):
    app.connect("source-read", list_methods)
