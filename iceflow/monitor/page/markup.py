"""Helpers for building HTML and SVG as element trees. No markup is made from strings, so text cannot inject any."""

from functools import cache
from importlib.resources import files
from xml.etree.ElementTree import Element, SubElement

from iceflow.model.printable import harmless


def add(parent: Element, tag: str, classes: str = "", text: str | None = None, **attributes: str | float) -> Element:
    """Append a new element to `parent` and return it. In the name of an attribute, `_` stands for `-`."""
    child = SubElement(parent, tag, {"class": classes.strip()} if classes.strip() else {})
    for name, value in attributes.items():
        child.set(name.replace("_", "-"), harmless(value) if isinstance(value, str) else number(value))
    child.text = None if text is None else harmless(text)
    return child


def number(value: float) -> str:
    return f"{value:.1f}".removesuffix(".0")


@cache
def asset(name: str) -> str:
    return files("iceflow.monitor.page.assets").joinpath(name).read_text(encoding="utf-8")
