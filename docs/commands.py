"""Puts each command's own help into the manual."""

from typer.main import get_command
from typer.testing import CliRunner

from likewise.cli.app import app


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "commands.md":
        return markdown
    for name in get_command(app).commands:
        text = CliRunner().invoke(app, [name, "--help"], prog_name="likewise").output
        markdown += f"\n## {name}\n\n```\n{text}```\n"
    return markdown
