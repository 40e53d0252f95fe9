"""Sphinx's settings. `make docs` builds the site from the repository's root, so a link works in both."""

from importlib.metadata import version as installed_version

project = "replaybank"
release = installed_version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "index"
include_patterns = ["index.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**"]
exclude_patterns = [".*", "benchmarks", "build", "runs", "src", "tests"]
myst_heading_anchors = 3

default_role = "code"
add_module_names = False
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"

html_theme = "furo"
html_title = project
html_copy_source = html_show_copyright = False
