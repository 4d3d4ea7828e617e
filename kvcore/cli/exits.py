"""How every command warns, and how it ends when it cannot finish."""

from __future__ import annotations

from typing import Any

import click

from kvcore.errors import Error, InvariantError

_INTERRUPTED = 130


def note(text: str) -> None:
    click.echo(f"Note: {text}", err=True)


class Refusal(click.ClickException):
    """Input that the command cannot work with."""

    exit_code = 2


class Group(click.Group):
    """Turns what a user can cause into one line and an exit status.

    Click itself ends quietly when the reader of a pipe has gone.
    """

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(_INTERRUPTED)
        except (InvariantError, BrokenPipeError):
            raise
        except Error as error:
            raise Refusal(str(error)) from error
        except MemoryError as error:
            raise Refusal("out of memory; use a smaller pool or a shorter input") from error
        except OSError as error:
            raise click.ClickException(str(error)) from error
