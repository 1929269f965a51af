"""The `attncc` command. Each subcommand is the `command` of one module here, imported only when it is asked for."""

from __future__ import annotations

import importlib
from typing import Any

import click

from attncc.core.errors import Error
from attncc.core.version import VERSION

COMMANDS = ("compile", "run", "opt", "explain", "bench", "tune", "targets", "cache")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"attncc.tools.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click ends quietly on these
            raise
        except ModuleNotFoundError:
            from attncc.core.installation import missing_packages

            if not (packages := missing_packages()):
                raise
            raise click.ClickException(f"this command needs the compiler; install {packages}") from None
        except (Error, OSError, MemoryError) as error:
            raise click.ClickException(str(error) or "out of memory") from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(VERSION, prog_name="attncc")
def main() -> None:
    """Compiles attention, with any score mod or mask, into fused flash kernels."""
