"""Converting stored state of an earlier format, once, when it is opened. The engine knows only today's format.

State is converted from the outside in: the directory of an `iceflow run`, then each node's directory, and then each
instance's store when that instance starts. The conversion of a directory keeps these rules:

1. It first checks that the state belongs to this flow and this input. State that is refused is not changed, so the
   release that wrote it can still resume it.
2. It then marks the directory as today's format, so that the earlier release refuses it from then on.
3. Each later step is atomic and can be repeated. After a kill, the next start finishes the conversion.

State that was moving between instances is in signed packets, and so is converted only when it has arrived.

The code for an old format is imported only when such state is met.

Internal: it may change in any release.
"""

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path

from iceflow.compile.points import FlowPoint
from iceflow.model.graph import InstanceId
from iceflow.net.packets.name import Name
from iceflow.runtime.actors.program import Program
from iceflow.runtime.callbacks.context import RunningContext
from iceflow.store import StateDirectory, Store

FORMAT_1_CHECKPOINT = b"m"  # only an instance's store of format 1 has this row


def program_to_resume(state: str | PathLike[str] | None, program: Program) -> Program:
    """Return the program as an earlier release compiled it, if the run or the node in `state` has that form."""
    if state is None or not (path := Path(state)).is_dir():
        return program

    def read_outline() -> Mapping[str, str]:
        from iceflow.migration.format_1.directories import stored_outline

        return stored_outline(path)

    return program_for_outline(read_outline, program)


def program_for_outline(read_outline: Callable[[], Mapping[str, str]], program: Program) -> Program:
    """Do as `program_to_resume` does, for the stored flow whose `Fingerprint.outline` that function returns."""
    is_pagerank = "rank" in program.actors and program.actors["rank"].describe() == "RankPart"
    is_components = "names" in program.actors and type(program.actors.get("rows")).__name__ == "SortedRows"
    if not (program.reduced_caches or is_pagerank or is_components):
        return program
    stored = read_outline()
    if is_pagerank:
        from iceflow.migration.format_1.apps.graphs import pagerank_of_format_1

        return pagerank_of_format_1(program) if "actor links" in stored else program
    if is_components:
        from iceflow.migration.format_1.apps.graphs import components_of_format_1

        return components_of_format_1(program) if "actor least" in stored and "actor names" not in stored else program
    from iceflow.migration.format_1.reduced_caches import program_as_stored

    return program_as_stored(stored, program) if stored else program


def migrate_run(directory: StateDirectory, app: Name, program: Program, check_finished: Callable[[], None]) -> None:
    """Convert the directory of an `iceflow run`. `check_finished` may refuse a run that has finished, by raising."""
    if directory.needs_conversion:
        from iceflow.migration.format_1.directories import convert_run

        convert_run(directory, app, program, check_finished)


def migrate_node(directory: StateDirectory, app: Name, node: str, program: Program) -> None:
    """Convert a node's directory. The node's store must be closed."""
    if directory.needs_conversion:
        from iceflow.migration.format_1.directories import check_node, convert_node

        check_node(directory.path, app, node, program)
        convert_node(directory, program)


def collectives_of_format_1() -> tuple[Callable[..., FlowPoint], Callable[..., FlowPoint]]:
    """Return the `all_reduce` and the `all_gather` of a worker program that began in format 1."""
    from iceflow.migration.format_1.worker_programs import all_gather, all_reduce

    return all_reduce, all_gather


def migrate_instance_store(store: Store, program: Program, instance: InstanceId, directory: Path | None) -> None:
    """Convert an instance's store, in one commit. `directory` holds the instance's other files."""
    if store.get(FORMAT_1_CHECKPOINT) is not None:
        from iceflow.migration.format_1.instances import convert

        store.commit(convert(store, FORMAT_1_CHECKPOINT, program, instance, directory))


def migrate_moved_state(program: Program, context: RunningContext) -> bool:
    """Convert what an instance has been given in a rescale that began in format 1. Return whether its state changed."""
    if not (context.state.tags("open") or context.state.tags("values")):
        return False
    from iceflow.migration.format_1.windows import convert_windows
    from iceflow.operators.windows.actors import TimeWindows

    if not isinstance(actor := program.actors[context.name], TimeWindows):
        return False
    return convert_windows(actor, context.state)
