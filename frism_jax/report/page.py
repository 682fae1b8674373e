"""The one page builder. A page is one HTML file that runs no script and fetches nothing; all text is escaped."""

import base64
import dataclasses
import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jinja2

if TYPE_CHECKING:
    from PIL import Image


@dataclasses.dataclass(frozen=True)
class Figure:
    png: bytes
    description: str

    @classmethod
    def thumbnail(cls, image: "Image.Image") -> "Figure":
        image.thumbnail((112, 112))
        buffer = io.BytesIO()
        image.save(buffer, "PNG")
        return cls(buffer.getvalue(), "The example's image")

    @property
    def address(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


@dataclasses.dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str | Sequence[Figure]]]


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[str | Figure | Table]


def render(title: str, lead: Sequence[str], warnings: Sequence[str], sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("frism_jax.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html.jinja").render(
        title=title, lead=lead, warnings=warnings, sections=sections
    )
    return encodable(page)


def encodable(text: str) -> str:
    """Returns `text` with escapes for lone surrogates, which come of half an emoji or a file name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def with_interval(estimate: Mapping[str, Any], form: str, factor: float = 1) -> str:
    """A `stats.Estimate`, as a dictionary, written like `0.5 (0.4 to 0.6)`."""
    value, low, high = (estimate[key] and estimate[key] * factor for key in ("value", "low", "high"))
    return f"{value:{form}}" if low is None else f"{value:{form}} ({low:{form}} to {high:{form}})"
