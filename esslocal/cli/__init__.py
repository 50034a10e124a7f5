"""The `esslocal` command. Each subcommand validates its options, calls one function and prints.

Subcommands import their implementation only when they run, so that `--help` starts quickly.
"""

import errno
import io
import logging
import os
import sys
from typing import Any

import click

from esslocal.cli import (
    check,
    compare,
    evaluate,
    export,
    find,
    inspect,
    localize,
    prelabel,
    search,
    stages,
    sweep,
)
from esslocal.utils.errors import InputError, log
from esslocal.utils.native_errors import describe_out_of_memory
from esslocal.utils.overwrite import InputOverwriteError
from esslocal.utils.process import ensure_interrupts, reduce_garbage_collection


class _CommandGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Run the subcommand, and report input and system errors in one line with no traceback."""
        try:
            with ensure_interrupts():
                return super().invoke(ctx)
        except InputOverwriteError as error:
            raise click.UsageError(str(error)) from None
        except InputError as error:
            raise click.ClickException(str(error)) from None
        except Exception as error:
            if message := describe_out_of_memory(error):
                raise click.ClickException(message) from None
            if not isinstance(error, OSError) or error.errno == errno.EPIPE:
                raise
            prefix = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(
                f"{prefix}{error.strerror or error}; check the path, its permissions and the free "
                "space, then run the command again"
            ) from None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _reject_repeated_options(click.Context(command, ctx, name), arguments)
        return name, command, arguments

    def list_commands(self, ctx: click.Context) -> list[str]:
        """List the commands in the order of their registration instead of alphabetically."""
        return list(self.commands)


def _reject_repeated_options(context: click.Context, arguments: list[str]) -> None:
    """Raise a usage error where Click would drop all but the last value of an option.

    `--jobs` may be repeated, since no result depends on it.
    """
    _, _, parameters = context.command.make_parser(context).parse_args(list(arguments))
    for option in parameters:
        if not isinstance(option, click.Option) or option.multiple or option.is_flag:
            continue
        if (count := parameters.count(option)) > 1 and option.name != "jobs":
            message = f"{option.opts[-1]} takes one value, but was given {count} times"
            raise click.UsageError(message, context)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(record.getMessage(), err=True)


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="esslocal")
@click.option("-q", "--quiet", is_flag=True, help="Show warnings and errors only.")
def main(quiet: bool) -> None:
    """Find objects in images by exact search for the best-scoring box.

    \b
    Examples:
      esslocal check photos/
      esslocal run photos/ --work work/photos
      esslocal localize --model work/photos/model.npz new/ --draw drawn/
    """
    reduce_garbage_collection()
    # NumPy imports faster with one thread. `process.limit_threads` raises the count where needed.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    if isinstance(sys.stdout, io.TextIOWrapper):  # Redirected output is UTF-8 in any locale.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    log.handlers, log.propagate = [_StderrHandler()], False
    log.setLevel(logging.WARNING if quiet else logging.INFO)


for _command in (
    stages.run,
    stages.extract,
    stages.codebook,
    stages.train,
    localize.localize,
    find.find,
    prelabel.prelabel,
    export.export,
    evaluate.evaluate,
    evaluate.report,
    sweep.sweep,
    compare.compare,
    search.search,
    check.check,
    inspect.status,
    inspect.info,
    inspect.configs,
    inspect.prune,
):
    main.add_command(_command)
