"""`iceflow graph`, and the layout."""

from itertools import combinations, pairwise
from xml.etree.ElementTree import fromstring

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import iceflow as ice
from iceflow.cli.main import cli, execute
from iceflow.config.target import bundled_apps, load_draft
from iceflow.monitor.page.drawing import draw_graph
from iceflow.monitor.page.layout import Arrow, Size, lay_out

SVG = "{http://www.w3.org/2000/svg}"


def of_class(svg, name):
    return [element for element in svg.iter() if name in element.get("class", "").split()]


def texts(element):
    return [text.text for text in element.iter(f"{SVG}text")]


@pytest.mark.parametrize("app", bundled_apps())
def test_every_bundled_app_is_drawn(app, tmp_path, capsys):
    params = {}
    if (draft := load_draft(app, params)).program is None:
        params = dict.fromkeys(draft.needed, "1")
        assert execute(cli, "iceflow", ["graph", app]) == 2
        assert f"add -p {next(iter(params))}=..." in capsys.readouterr().err
    flags = [f"--param={key}={value}" for key, value in params.items()]
    assert execute(cli, "iceflow", ["graph", app, *flags, "-o", str(tmp_path / "app.svg")]) == 0
    svg, graph = fromstring((tmp_path / "app.svg").read_bytes()), load_draft(app, params).program.graph
    assert svg.tag == f"{SVG}svg"
    assert [texts(actor)[0] for actor in of_class(svg, "actor")] == list(graph.actors)
    assert [texts(edge)[0] for edge in of_class(svg, "edge")] == [edge.link for edge in graph.edges]
    assert len(of_class(svg, "feedback")) == sum(edge.feedback for edge in graph.edges)


def test_standard_output_gets_the_drawing_alone(tmp_path, capsys):
    (tmp_path / "noisy.py").write_text(
        "import iceflow as ice\nprint('loading')\n"
        "def build():\n    flow = ice.Flow('noisy')\n"
        "    flow.source(ice.io.Items([1])).map(str, name='text', instances=3).sink(ice.io.Lines('-'))\n"
        "    return flow\n"
    )
    assert execute(cli, "iceflow", ["graph", str(tmp_path / "noisy.py")]) == 0
    assert "3 instances" in texts(fromstring(capsys.readouterr().out))


@pytest.mark.parametrize(("name", "complaint"), [("a.png", "ends in .svg"), ("no/a.svg", "No such file")])
def test_a_bad_output_is_refused(name, complaint, tmp_path, capsys):
    assert execute(cli, "iceflow", ["graph", "hamming", "-o", str(tmp_path / name)]) == 2
    assert complaint in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_markup_and_control_characters_stay_text():
    flow, name = ice.Flow("marked"), '<script>"&amp;'
    flow.source(ice.io.Items([1]), name=name).sink(ice.io.Lines("-"))
    graph = flow.compile().graph
    svg = fromstring(
        draw_graph(replace(graph, actors=graph.actors | {name: replace(graph.actors[name], kind="\0]]>")}))
    )
    assert texts(of_class(svg, "actor")[0])[:2] == [name, r"\x00]]>"]
    assert not list(svg.iter(f"{SVG}script"))


def overlap(a, b):
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


sizes = st.builds(Size, st.integers(90, 220), st.integers(56, 300))
labels = st.builds(Size, st.integers(30, 80), st.integers(20, 48))


@settings(max_examples=60, deadline=None, database=None)
@given(st.lists(sizes, min_size=1, max_size=9), st.data())
def test_nothing_overlaps_and_no_arrow_crosses_a_box(box_sizes, data):
    boxes = {str(number): size for number, size in enumerate(box_sizes)}
    names = st.sampled_from(list(boxes))
    arrows = data.draw(st.lists(st.builds(Arrow, names, names, labels), max_size=14))
    layout = lay_out(boxes, arrows)
    frames = {name: (x, y, x + boxes[name].width, y + boxes[name].height) for name, (x, y) in layout.boxes.items()}
    covered = list(frames.values())
    for (source, target, (width, height)), (points, (x, y)) in zip(arrows, layout.routes, strict=True):
        covered.append((x - width / 2, y - height / 2, x + width / 2, y + height / 2))
        for (x, y), (left, top, right, bottom) in ((points[0], frames[source]), (points[-1], frames[target])):
            assert left <= x <= right and top <= y <= bottom
        for a, b in pairwise(points):
            piece = (min(a.x, b.x), min(a.y, b.y), max(a.x, b.x), max(a.y, b.y))
            assert not any(overlap(piece, frame) for frame in frames.values())
    assert not any(overlap(a, b) for a, b in combinations(covered, 2))
    assert all(min(area) >= 0 and area[2] <= layout.size.width and area[3] <= layout.size.height for area in covered)


def test_arrows_are_untangled():
    arrows = [Arrow(a, b, Size(40, 20)) for a, b in ("az", "by", "cx")]
    boxes = lay_out(dict.fromkeys("abcxyz", Size(100, 60)), arrows).boxes
    assert all(boxes[arrow.source].y == boxes[arrow.target].y for arrow in arrows)
