"""Loads a site's target, checks that its hosts can run the flow, and finds the files that they need for it."""

import math
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from iceflow.cluster.flowgraph.document import Offer
from iceflow.cluster.plan.placement import first_source, may_create_run, new_grants
from iceflow.config.draft import Draft, parse_actor_list
from iceflow.config.target import bundled_apps, load_draft
from iceflow.config.user_code import noting_directories
from iceflow.config.yaml_actors import located
from iceflow.config.yaml_tree import one_or_many
from iceflow.model.errors import ConfigError, nearest
from iceflow.model.graph import Graph
from iceflow.model.labels import all_of, missing, the_labels
from iceflow.model.parameters.conversion import Value
from iceflow.net.packets.name import Name
from iceflow.net.security.keys import check_app
from iceflow.site.description import Site, SiteHost
from iceflow.site.node_options import argument_text
from iceflow.stream.protocol.names import app_prefix


class SiteFlow(msgspec.Struct, frozen=True):
    """The flow, as the hosts get it."""

    app: Name
    target: str  # one of `files`, or else a bundled app or a full path on the hosts
    files: Mapping[str, Path] = {}  # by their paths in a host's copy


def load_flow(site: Site, out: Path) -> SiteFlow:
    """Load the target, unless it is a full path: that is a file on the hosts, which need not be on this machine."""
    place = site.top["target"]
    target = argument_text(place, "`target`")
    is_bundled = target in bundled_apps()
    if (is_bundled or os.path.isabs(target)) and "files" in site.top:
        raise site.top["files"].error("`files` are copied with a `target` that is a file near this one; remove `files`")
    if os.path.isabs(target):
        if site.app is None:
            raise place.error(
                "a full path names a file on the hosts, which is neither read nor copied from here; "
                "add `app` with the flow's name, or give the path relative to this file"
            )
        return SiteFlow(_app(site.app, site.top["app"]), target)
    path = os.path.join(os.path.dirname(site.path), target)
    if not is_bundled and not os.path.exists(path):
        remedy = "give its path relative to this file" if Path(path).suffix else nearest(target, bundled_apps())
        raise place.error(f"there is no bundled app {target!r}, and no file {path}; {remedy}")
    with noting_directories() as homes:
        draft = _load(site, target if is_bundled else path)
    _check_placement(site, draft)
    app = _app(site.app or draft.app, site.top.get("app", place))
    if is_bundled:
        return SiteFlow(app, target)
    file = Path(path).parent.resolve() / Path(path).name
    listed = [found for item in one_or_many(site.top.get("files")) for found in _listed_files(item, site, out)]
    files = {file, *_imported_from(homes), *listed}
    root = os.path.commonpath([site.path.parent.resolve(), *(one.parent for one in files)])
    return SiteFlow(app, os.path.relpath(file, root), {os.path.relpath(one, root): one for one in sorted(files)})


def _app(text: str, place: Value) -> Name:
    with located(place):
        check_app(app := app_prefix(text))
    return app


def _load(site: Site, target: str) -> Draft:
    """Load the target. A mistake is put on the line of the first parameter that its message names, if there is one."""
    params = site.top.get("params")
    try:
        draft = load_draft(target, site.params, site.workers)
    except ConfigError as error:
        names = re.findall(r"(?:parameter '|-p )([^\s')=]+)", str(error))
        places = [params.keys[name] for name in names if params is not None and name in params.keys]
        raise [*places, site.top["target"]][0].error(str(error)) from None
    if draft.needed:
        names = [", ".join(draft.needed), *filter(None, [draft.alternative])]
        raise (params or site.top["target"]).error(
            f"{site.target} needs a value for {' or '.join(f'`{name}`' for name in names)}; add that under `params`"
        )
    return draft


def _check_placement(site: Site, draft: Draft) -> None:
    """Refuse a site on which the flow would wait for ever. The coordinator's own rules decide that."""
    assert draft.program is not None
    graph, place = draft.program.graph, site.top["hosts"]
    for node, instances in draft.nodes.items():
        if instances and node not in site.hosts:
            raise place.error(
                f"`nodes:` of {site.target} keeps {instances[0]} for node {node!r}, which is not a host; "
                f"add it here, or change `nodes:`"
            )
    offers = {name: _offer(host, draft, graph) for name, host in site.hosts.items()}
    granted = new_grants(graph, offers, {}, {}, quiet_seconds=math.inf)
    for instance in graph.ids:
        if instance not in granted:
            requires = graph.actors[instance.actor].requires
            host = f"a host with {the_labels(requires)}" if requires else "a host"
            raise place.error(f"no host would run {instance}; list it in the `actors` of {host}, or add {host} without")
    reserved = {instance: node for node, instances in draft.nodes.items() for instance in instances}
    if not any(may_create_run(graph, offer, reserved) for offer in offers.values()):
        raise place.error(f"no host would start the run, as no spare does; list {first_source(graph)} in `actors`")


def _offer(host: SiteHost, draft: Draft, graph: Graph) -> Offer:
    """Return what the host's daemon will offer, with the config's `nodes:` taken into account as the daemon does."""
    listed = None if host.spare else draft.nodes.get(host.name)
    if host.actors is not None:
        listed = ()
        for item in host.actors:
            text = argument_text(item, "each of a host's `actors`")
            with located(item):
                listed += parse_actor_list(graph, [text])
    labels = all_of(host.labels, draft.labels.get(host.name, ()))
    for instance in listed or ():
        if lacking := missing(graph.actors[instance.actor].requires, labels):
            raise host.place.error(
                f"host {host.name!r} is to run {instance}, which requires {the_labels(lacking)}; "
                f"add that to its `labels`, or give {instance.actor!r} to another host"
            )
    return Offer(listed, host.spare, labels)


def _imported_from(homes: set[Path]) -> Iterator[Path]:
    """Yield the files of the modules that have been imported from these directories, apart from IceFlow's own.

    A module's name tells which directory it was found in, so those of a virtual environment in there do not count.
    """
    for name, module in list(sys.modules.items()):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            depth = name.count(".") + (Path(file).stem == "__init__")
            is_ours = name.partition(".")[0] in ("iceflow", "__main__", "__mp_main__")
            if not is_ours and not homes.isdisjoint(Path(file).parents[depth : depth + 1]):
                yield Path(file)


def _listed_files(item: Value, site: Site, out: Path) -> list[Path]:
    """Return the files that an item of `files` stands for. None may be in `out`, which has all keys."""
    text = argument_text(item, "each of `files`")
    path = Path(os.path.normpath(site.path.parent.resolve() / text))
    if not path.exists():
        raise item.error(f"there is no file or directory {text}; give its path relative to this file")
    inside = [one for one in path.rglob("*") if one.is_file() and "__pycache__" not in one.parts]
    if out.resolve().is_relative_to(path.resolve()) or any(
        one.resolve().is_relative_to(out.resolve()) or one.name in ("anchor.key", "node.key") for one in [path, *inside]
    ):
        raise item.error(f"{text} would bring private keys or {out} to every host; list only what the flow needs")
    return inside if path.is_dir() else [path]
