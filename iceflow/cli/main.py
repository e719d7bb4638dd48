"""The entry points of `iceflow` and `iceflow-node`, which turn every failure into a message and an exit code."""

import io
import os
import re
import sys
from typing import NoReturn

import click

from iceflow.cli.commands import checking, forwarder, node, run, testbed, trace, watching
from iceflow.cli.commands.operating import admin, lifecycle, settings, state
from iceflow.cli.commands.provisioning import keys, site
from iceflow.codec.columns.extra import prefer_system_allocator
from iceflow.model.errors import ConfigError, IceFlowError
from iceflow.model.printable import harmless_message
from iceflow.model.secrets.redaction import redact_quoted, remember_parameters

_version = click.version_option(package_name="iceflow", message="iceflow %(version)s")


_COMMANDS = [
    *(run.run, node.node, forwarder.forwarder, keys.keys, site.site, testbed.testbed),
    *(checking.check, checking.graph),
    *(lifecycle.stop, lifecycle.snapshot),
    *(admin.scale, admin.drain, admin.replace, admin.revoke, settings.set_settings),
    *(watching.status, watching.top, watching.tap, watching.fetch, state.get, trace.trace),
]


@click.group(commands=_COMMANDS)
@_version
def cli() -> None:
    """Dataflow on Named Data Networking.

    To try it: iceflow run word-count -p input=FILE
    """


def main() -> NoReturn:
    sys.exit(execute(cli, "iceflow", sys.argv[1:]))


def node_main() -> NoReturn:
    sys.exit(execute(_version(cli.commands["node"]), "iceflow-node", sys.argv[1:]))


def execute(command: click.Command, name: str, arguments: list[str]) -> int:
    """Run a command and return the exit code: 0 done, 1 failed, 2 bad usage or config, 130 interrupted."""
    prefer_system_allocator()  # before the flow's own code imports pyarrow
    try:
        with command.make_context(name, arguments, help_option_names=["-h", "--help"]) as context:
            command.invoke(context)
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.ClickException as error:
        _show_usage_error(error, arguments)
        if _may_be_a_parameter(error):
            click.echo("To set one of the target's parameters, write -p KEY=VALUE.", err=True)
        return error.exit_code
    except IceFlowError as error:
        click.echo(harmless_message(f"iceflow: {error}"), err=True)
        return 2 if isinstance(error, ConfigError) else 1
    except (KeyboardInterrupt, click.Abort):
        return 130
    except BrokenPipeError:
        from iceflow.runtime.actors.failure import has_reader_left

        if not has_reader_left():  # the broken pipe is not standard output
            raise
    except SystemExit as error:  # IceFlow's own commands never raise it
        code = redact_quoted(repr(error.code))
        click.echo(f"iceflow: the flow's code called sys.exit({code}) before the command was done", err=True)
        return 1
    finally:
        _flush_standard_output()
    return 0


def _show_usage_error(error: click.ClickException, arguments: list[str]) -> None:
    """Print the error with secrets masked.

    A usage error quotes arguments, and one of them may be a misplaced password, as in `-p password= WORD`.
    """
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=True):
        name, _, value = re.sub(r"^(--param=|-p(?=.+=))", "", argument).partition("=")
        remember_parameters({name: value or following, "": argument})
    shown = io.StringIO()
    error.show(shown)
    click.echo(redact_quoted(shown.getvalue()), err=True, nl=False)


def _flush_standard_output() -> None:
    """Flush standard output, and ignore that its reader may have closed it, as `head` does.

    The descriptor is then pointed at /dev/null, or Python would complain when it flushes again at exit.
    """
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _may_be_a_parameter(error: click.ClickException) -> bool:
    """Whether a command that takes `-p` was given an unknown option or an argument too many."""
    if not isinstance(error, click.UsageError) or error.ctx is None:
        return False
    takes_parameters = any("-p" in option.opts for option in error.ctx.command.params)
    return takes_parameters and type(error) in (click.UsageError, click.NoSuchOption)
