"""Printing of results on standard output, and of messages on standard error."""

import re
import sys
from typing import Any

import click

lazy from sqlsim.results import display
lazy from sqlsim.results.display import escape_control_characters
lazy from sqlsim.results.result import Result

# A quoted value, which is not rewritten, or a Python keyword with an optional value.
_KEYWORD_PATTERN = re.compile(
    r"""(?<!\w)(?:'[^']*'|"[^"]*")|(?<![\w/.-])([a-z_]+)(=(?:'[^']*'|"[^"]*"|\w*))?(?![\w/])"""
)


def print_result(result: Result[Any], output_format: str) -> None:
    """Print `result` on standard output as "table", "json" or "csv"."""
    if output_format == "table":
        click.echo(display.format_text(result.to_text_table()))
        return
    columns = result.to_dict()
    rows = zip(*columns.values(), strict=True)
    if output_format == "json":
        objects = [dict(zip(columns, row, strict=True)) for row in rows]
        click.echo(display.format_json(objects, indent=2))
        return
    display.write_csv(sys.stdout, columns, rows)


def print_message(text: object) -> None:
    """Print `text` on standard error, with control characters escaped."""
    click.echo("\n".join(map(escape_control_characters, str(text).split("\n"))), err=True)


def rewrite_keywords_as_flags(message: str, command: click.Command) -> str:
    """Replace the Python keywords in `message` with the flags that `command` has for them."""
    flags = {flag for parameter in command.params for flag in parameter.opts}

    def replace_keyword(match: re.Match[str]) -> str:
        name, value = match[1] or "", match[2] or ""
        flag = f"--{name.replace('_', '-')}"
        if flag not in flags or not (value or "_" in name):
            return match[0]
        value = {"=True": "", "=None": "none"}.get(value, value[1:])
        return f"{flag} {value}".strip()

    return _KEYWORD_PATTERN.sub(replace_keyword, message)
