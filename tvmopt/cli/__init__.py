"""The `tvmopt` command. Only the commands that compile import TVM."""

from typing import Annotated

import typer

from .. import __version__
from ..runtime.commands import output
from ..runtime.commands.bundles import add_commands
from ..runtime.commands.program import new_app, start
from . import compiling, listing, showing

app = new_app("Compile, tune and check fused optimizer steps.")
app.command("list")(listing.list_rules)
app.command()(showing.show)
app.command()(compiling.tune)
app.command()(compiling.build)
add_commands(app, compiling.on_demand)


def _print_version(asked: bool) -> None:
    if asked:
        output.line(f"tvmopt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    start(app, "tvmopt")
