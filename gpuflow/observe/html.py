"""Fills the HTML templates, and escapes whatever they are given."""

from typing import Any

from dask.utils import format_bytes
from jinja2 import Environment, PackageLoader, StrictUndefined

_templates = Environment(
    loader=PackageLoader("gpuflow.observe"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(bytes=format_bytes, number="{:,}".format)


def render(template: str, **facts: Any) -> str:
    return _templates.get_template(f"{template}.html").render(facts)
