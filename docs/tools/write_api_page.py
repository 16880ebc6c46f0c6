"""Write docs/api.md from the public names' signatures and docstrings."""

import annotationlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path

import gpppl

API_PAGE = Path(__file__).parents[1] / "api.md"

_SECTIONS = {
    "Kernels and bases": ("kernels",),
    "Models": ("models", "presets", "analysis", "solvers", "inputs"),
    "Sampling and prediction": ("posterior", "utils"),
    "Checks and comparison": ("checks", "studies"),
    "Presentation": ("reporting", "plots"),
}
"""The packages whose public names each section lists."""


def _iterate_sections() -> Iterator[tuple[str, list[str]]]:
    packages = {name: getattr(gpppl, name).__module__.split(".")[1] for name in gpppl.__all__}
    for title, members in _SECTIONS.items():
        yield title, [name for x in members for name, package in packages.items() if package == x]


def _format_call(name: str, value: Callable[..., object]) -> str:
    """Return the call with its parameters' names and defaults."""
    if inspect.isclass(value) and (issubclass(value, Warning) or inspect.isabstract(value)):
        return name
    signature = inspect.signature(value, annotation_format=annotationlib.Format.STRING)
    parameters = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def format_summary() -> str:
    """Return the page for the repository: a line for each public name."""
    lines = [
        "# API",
        "",
        "Every name is in `gpppl`. `help` and the documentation site have the parameters and an "
        "example of each. `bash scripts/docs` writes this page from the docstrings.",
    ]
    for title, names in _iterate_sections():
        lines += ["", f"## {title}", "", "| Name | Purpose |", "|---|---|"]
        for name in names:
            value = getattr(gpppl, name)
            summary = " ".join(inspect.getdoc(value).split("\n\n")[0].split()).replace("|", r"\|")
            lines.append(f"| `{_format_call(name, value)}` | {summary} |")
    return "\n".join(lines) + "\n"


def format_full_reference() -> str:
    """Return the page for the site, in which Sphinx expands each docstring."""
    lines = ["# API"]
    for title, names in _iterate_sections():
        lines += ["", f"## {title}", "", "```{eval-rst}"]
        for name in names:
            directive = "autoclass" if inspect.isclass(getattr(gpppl, name)) else "autofunction"
            lines += [f".. {directive}:: gpppl.{name}", ""]
        lines.append("```")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    API_PAGE.write_text(format_summary(), "utf-8")
