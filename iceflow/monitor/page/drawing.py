"""Draws a flowgraph that is not running, for `iceflow graph`. The live drawing uses the same arrows and labels."""

from collections.abc import Sequence
from itertools import pairwise
from xml.etree.ElementTree import Element, indent, tostring

from iceflow.model.graph import ActorSpec, Edge, Graph
from iceflow.model.printable import harmless
from iceflow.monitor.figures import notable_ports
from iceflow.monitor.page.layout import Arrow, ArrowPath, Point, Size, lay_out
from iceflow.monitor.page.markup import add, asset, number
from iceflow.monitor.text import fit, pixels

NAME_FONT = 14.5  # a little more than the real size, since names are bold
SMALL_FONT = 11.0
PAD = 12.0

_LINE = 14.0
_HEAD = 8.0  # the length of an arrow's head
_WIDEST = 220.0


def draw_graph(graph: Graph) -> str:
    """Return a complete SVG document."""
    captions = [_caption(graph, edge) for edge in graph.edges]
    labels = [Size(max(pixels(line, SMALL_FONT) for line in c) + 14, _LINE * len(c) + 6) for c in captions]
    arrows = [Arrow(edge.source, edge.target, label) for edge, label in zip(graph.edges, labels, strict=True)]
    sizes = {name: _size(spec, _loops(graph, spec), arrows) for name, spec in graph.actors.items()}
    layout = lay_out(sizes, arrows)
    svg = canvas(layout.size, graph.name)
    svg.set("xmlns", "http://www.w3.org/2000/svg")
    add(svg, "style").text = asset("drawing.css")
    add(svg, "rect", "paper", width="100%", height="100%")
    for edge, caption, size, route in zip(graph.edges, captions, labels, layout.routes, strict=True):
        group = draw_arrow(svg, route, "feedback" if edge.feedback else "", arch=edge.source == edge.target)
        add(group, "title", text=f"{edge.source}.{edge.output} → {edge.target}.{edge.input}")
        draw_label(group, route.label, size, caption)
    for name, spec in graph.actors.items():
        _draw_actor(svg, spec, _loops(graph, spec), layout.boxes[name], sizes[name])
    indent(svg)
    return tostring(svg, encoding="unicode", xml_declaration=False) + "\n"


def canvas(size: Size, title: str) -> Element:
    width, height = number(size.width), number(size.height)
    svg = Element("svg", {"class": "flow", "width": width, "height": height, "viewBox": f"0 0 {width} {height}"})
    add(svg, "title", text=title)
    return svg


def draw_arrow(svg: Element, route: ArrowPath, classes: str, *, arch: bool) -> Element:
    """Draw an arrow and return its group. `arch` is for an arrow from an actor to itself."""
    group, (*points, tip) = add(svg, "g", f"edge {classes}"), route.points
    if arch:
        start, right, left = points
        path = f"M{_at(start)}V{number(right.y + 8)}q0,-8 -8,-8H{number(left.x + 8)}q-8,0 -8,8V{number(tip.y - _HEAD)}"
        head = f"M{_at(tip)}l-4.5,-{number(_HEAD)}h9z"
    else:
        back = -_HEAD if tip.x > points[0].x else _HEAD
        neck = Point(tip.x + back, tip.y)
        path = f"M{_at(points[0])}"
        for a, b in pairwise([*(point for point in points if abs(point.x - tip.x) > _HEAD), neck]):
            middle = number((a.x + b.x) / 2)
            path += f"H{number(b.x)}" if a.y == b.y else f"C{middle},{number(a.y)} {middle},{number(b.y)} {_at(b)}"
        head = f"M{_at(tip)}l{number(back)},-4.5v9z"
    add(group, "path", "line", d=path)
    add(group, "path", "head", d=head)
    return group


def draw_label(group: Element, centre: Point, size: Size, lines: Sequence[str]) -> None:
    top = centre.y - size.height / 2
    add(group, "rect", "label", x=centre.x - size.width / 2, y=top, width=size.width, height=size.height, rx=7)
    for row, line in enumerate(lines, 1):
        add(group, "text", "small middle" + (" muted" if row > 1 else ""), line, x=centre.x, y=top + _LINE * row)


def _at(point: Point) -> str:
    return f"{number(point.x)},{number(point.y)}"


def _caption(graph: Graph, edge: Edge) -> list[str]:
    output, into = notable_ports(graph, edge)
    ports = f"{output} → {into}".strip() if output or into else ""
    way = "to peers" if edge.peers else "feedback" if edge.feedback else ""
    return [fit(harmless(line), SMALL_FONT, _WIDEST * 0.6) for line in (edge.link, ports, way) if line]


def _instance_count(spec: ActorSpec) -> str:
    span = f" to {spec.max_instances}" if spec.max_instances > spec.instances else ""
    return f"{spec.instances}{span} instance{'s' if spec.max_instances > 1 else ''}"


def _loops(graph: Graph, spec: ActorSpec) -> str:
    """Name the loops that an actor is in, such as "loop 1.2" for the flow's second loop inside its first."""
    loops = list(dict.fromkeys(loop for actor in graph.actors.values() for loop in actor.loops))
    return f"loop {'.'.join(str(loops.index(loop) + 1) for loop in spec.loops)}" if spec.loops else ""


def _size(spec: ActorSpec, loops: str, arrows: Sequence[Arrow]) -> Size:
    small = max(pixels(text, SMALL_FONT) for text in (harmless(spec.kind), f"{_instance_count(spec)}    {loops}"))
    arches = [arrow.label.width + 64 for arrow in arrows if arrow.source == arrow.target == spec.name]
    return Size(round(max([min(max(pixels(spec.name, NAME_FONT), small) + 2 * PAD + 1, _WIDEST), *arches])), 68)


def _draw_actor(svg: Element, spec: ActorSpec, loops: str, at: Point, size: Size) -> None:
    role = "looped" if spec.loops else "end" if not (spec.inputs and spec.outputs) else ""
    group = add(svg, "g", f"actor {role}", transform=f"translate({_at(at)})")
    add(group, "title", text=f"{spec.name}: {spec.kind}")
    for shift in (8, 4)[2 - min(spec.max_instances - 1, 2) :]:
        add(group, "rect", "box", x=shift, y=shift, width=size.width - 2 * shift, height=size.height, rx=9)
    add(group, "rect", "box", width=size.width, height=size.height, rx=9)
    room = size.width - 2 * PAD
    add(group, "text", "name", fit(spec.name, NAME_FONT, room), x=PAD, y=22)
    add(group, "text", "small muted", fit(harmless(spec.kind), SMALL_FONT, room), x=PAD, y=39)
    add(group, "text", "small", _instance_count(spec), x=PAD, y=56)
    if loops:
        add(group, "text", "small right loop", loops, x=size.width - PAD, y=56)
