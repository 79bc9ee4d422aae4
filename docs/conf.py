"""The Sphinx site. Build it with ``make docs``."""

from importlib import metadata

project = "pyro_snf"
release = metadata.version(project)
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.viewcode"]
exclude_patterns = ["**/.ipynb_checkpoints"]

html_theme = "furo"
html_title = project
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["site.css"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
# The notebooks are committed with their outputs, and `make tutorials` runs them.
nb_execution_mode = "off"
nb_merge_streams = True

add_module_names = False
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
default_role = "code"
toc_object_entries_show_parents = "hide"
