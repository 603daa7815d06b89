"""The command line: it parses arguments, calls the Python API and prints the results.

Commands import the API lazily, so that `--help` loads no engine.
"""

from typing import Any

import click

from sqlsim.cli import evaluation, linkage, loading, recommender, records, scoring, tables
from sqlsim.cli.output import rewrite_keywords_as_flags
from sqlsim.cli.verbosity import verbose_option
from sqlsim.errors import SqlsimError, redact_passwords, user_suggestions_enabled
lazy from sqlsim.results.display import escape_control_characters


class _ErrorReportingGroup(click.Group):
    """A group that prints errors without a traceback, passwords or control characters."""

    def invoke(self, context: click.Context) -> Any:
        try:
            with user_suggestions_enabled.set(True):
                return super().invoke(context)
        except SqlsimError as error:
            command = self.commands[context.invoked_subcommand or ""]
            raise click.ClickException(
                escape_control_characters(rewrite_keywords_as_flags(str(error), command))
            ) from error
        except click.UsageError as error:
            raise click.UsageError(redact_passwords(error.format_message()), error.ctx) from error
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            context.exit(130)


@click.group(
    cls=_ErrorReportingGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="sqlsim")
def main() -> None:
    """Similar users, similar items and recommendations, computed inside your database.

    DB is a database's path or URL. SOURCE is a DB, or a file that is read into memory.
    """


for _module in (loading, scoring, records, linkage, tables, recommender, evaluation):
    for _command in _module.COMMANDS:
        _command.short_help = str(_command.help).partition("\n")[0]  # click would truncate it
        main.add_command(verbose_option(_command))
