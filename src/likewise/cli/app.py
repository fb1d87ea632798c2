"""The `likewise` command."""

import atexit
import gc
import io
import sys

import typer

from likewise import __version__
from likewise.cli.classify import classify
from likewise.cli.compare import compare
from likewise.cli.demo import demo
from likewise.cli.fit import fit
from likewise.cli.predict import predict
from likewise.cli.spots import spots
from likewise.errors import LikewiseError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (fit, compare, predict, classify, spots, demo):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _handle_global_options(
    version: bool = typer.Option(False, "--version", help="Show the version."),
) -> None:
    """Likelihood inference where the likelihood is hard."""
    if version:
        print(f"likewise {__version__}")
        raise typer.Exit


def main() -> None:
    """Run the command. Invalid input prints one message and exits with status 2."""
    # Garbage collection passes over the imported modules, during the run and at exit, are a
    # large fraction of the time of a small fit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app()
    except (LikewiseError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
