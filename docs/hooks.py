"""MkDocs hooks that add the repository's root pages and the API reference to the site."""

import inspect
from pathlib import Path

import griffe
from mkdocs.structure.files import File

import mrhmm_geo
from mrhmm_geo.io.maps import read_legend

ROOT_PAGES = "README.md", "CONTRIBUTING.md", "CHANGELOG.md"
EXPORTS = [getattr(mrhmm_geo, name) for name in mrhmm_geo.__all__]
FUNCTIONS = {
    f"{item.__module__}.{item.__name__}": item for item in EXPORTS if inspect.isfunction(item)
}
CLASS_PATHS = [f"{item.__module__}.{item.__name__}" for item in EXPORTS if inspect.isclass(item)]


class RuntimeDocstrings(griffe.Extension):
    """Use the run-time docstring of each public function, which also lists its options."""

    def on_function_instance(self, *, func, **kwargs):
        if func.path in FUNCTIONS:
            func.docstring.value = inspect.getdoc(FUNCTIONS[func.path])


def on_files(files, config):
    """Add `ROOT_PAGES` to the site, with their links made relative to docs/."""
    for name in ROOT_PAGES:
        text = Path(config.config_file_path).with_name(name).read_text("utf-8")
        files.append(File.generated(config, name, content=text.replace("](docs/", "](")))


def on_page_markdown(markdown, page, **kwargs):
    """Resolve links to `ROOT_PAGES`, and append the mkdocstrings directives to api.md."""
    for name in ROOT_PAGES:
        markdown = markdown.replace(f"](../{name}", f"]({name}")
    if page.file.src_uri == "api.md":
        for heading, paths in ("Functions", FUNCTIONS), ("Classes", CLASS_PATHS):
            markdown += f"\n## {heading}\n" + "".join(f"\n::: {path}\n" for path in paths)
        markdown += "\n## mrhmm_geo.io.maps\n"
        markdown += f"\n::: {read_legend.__module__}.{read_legend.__name__}\n"
    return markdown
