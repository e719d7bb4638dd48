"""The steps that put one given actor into the graph: sources, sinks and users' own actors."""

from typing import Any

from msgspec.structs import replace

from iceflow.compile.points import FlowPoint, GraphBuilder
from iceflow.model.errors import GraphError
from iceflow.model.options import StepOptions
from iceflow.operators.connectors.shedding import SheddingSource, WhenFull
from iceflow.operators.connectors.sink import SinkActor
from iceflow.operators.connectors.source import Epochs, SourceActor
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.connectors import SinkInput


def source(
    builder: GraphBuilder, connector: Any, epoch: Epochs, when_full: WhenFull, options: StepOptions
) -> FlowPoint:
    if not hasattr(connector, "as_source") or isinstance(connector, type):
        raise GraphError(
            f"flow.source takes a source, such as ice.io.Lines(path) or ice.io.Items(records), "
            f"not {type(connector).__name__}"
        )
    reader = connector.as_source()
    actor = SourceActor(reader, epoch) if when_full == "wait" else SheddingSource(reader, epoch, when_full)
    name = builder.wiring.add(actor, "source", options)
    spec = builder.wiring.specs[name]
    if spec.max_instances > 1 and not reader.splits:
        raise GraphError(f"source {name!r} cannot be split between instances; give them to the next step", name)
    if spec.max_instances > spec.instances:
        raise GraphError(f"source {name!r} is split once and for all; give `instances` as one number", name)
    if spec.instances > 1 and actor.has_epoch_per_record and reader.endless:
        raise GraphError(
            f'with epoch="each", a record of one instance of {name!r} would wait for the next record of every other; '
            f"give `instances` to the next step",
            name,
        )
    builder.wiring.specs[name] = replace(
        spec,
        commits_each_read=actor.has_epoch_per_record or when_full != "wait",
        has_input_at_hand=not (actor.source.endless or actor.source.is_pipe()),
    )
    point = FlowPoint(builder, ()).output_of(name)
    point.schema = reader.arrow_schema()
    return point


def sink(point: FlowPoint, connector: Any, options: StepOptions) -> None:
    if not hasattr(connector, "as_sink") or isinstance(connector, type):
        raise GraphError(f"sink takes a sink, such as ice.io.Jsonl(path), not {type(connector).__name__}")
    writer = connector.as_sink()
    name = point.add(SinkActor(writer, SinkInput(schema=point.schema)), "sink", options, single=True)
    if point.wiring.specs[name].max_instances > 1 and not writer.splits:
        raise GraphError(f"sink {name!r} has one writer; remove `instances` from it", name)
    point.feed(name)
    point.builder.on_sink(name)


def apply(point: FlowPoint, actor: Actor, name_prefix: str, options: StepOptions) -> FlowPoint:
    if isinstance(actor, Actor) and (len(actor.inputs) != 1 or len(actor.outputs) != 1):
        raise GraphError(
            f"apply needs an actor with one input and one output; add {type(actor).__name__} with flow.actor "
            f"and wire it with flow.connect"
        )
    name = point.add(actor, name_prefix, options, single=True)
    point.builder.kept_actors.append(name)
    point.feed(name, actor.inputs[0])
    return point.output_of(name, actor.outputs[0])
