"""The `kvcore` command. Each subcommand is a module of this package."""

import click

from kvcore.cli.exits import Group
from kvcore.cli.generate import generate_command
from kvcore.cli.plan import plan_command
from kvcore.cli.replay import replay_command
from kvcore.cli.train_extractor import train_extractor_command


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="kvcore", message="kvcore %(version)s")
def main() -> None:
    """Tools around kvcore, the KV cache memory manager."""


main.add_command(generate_command)
main.add_command(plan_command)
main.add_command(replay_command)
main.add_command(train_extractor_command)
