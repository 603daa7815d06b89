"""The commands `link` and `deduplicate`."""

from typing import Any

import click

from sqlsim.api.options import DeduplicateOptions, LinkageOptions
from sqlsim.cli.flags import PATH_TYPE, Keywords, build_flags, collect_options
from sqlsim.cli.options import format_option, source_argument
from sqlsim.cli.output import print_message
from sqlsim.cli.records import (
    open_record_pair,
    open_records,
    output_options,
    record_options,
    record_source_options,
    right_options,
    validate_destinations,
    write_link_result,
)
lazy from sqlsim.linkage.model import validate_model_path
lazy from sqlsim.results.linkage import Linkage

save_model_option = click.option(
    "--save-model",
    type=PATH_TYPE,
    metavar="FILE",
    help="Save the match model, for --model.",
)


@click.command()
@click.argument("left", type=PATH_TYPE)
@click.argument("right", type=PATH_TYPE)
@record_options
@right_options
@collect_options("link_keywords", *build_flags(LinkageOptions))
@save_model_option
@output_options
@record_source_options
@format_option
def link(
    left: str,
    right: str,
    features: Keywords,
    right_keywords: Keywords,
    link_keywords: Keywords,
    save_model: str | None,
    output: Keywords,
    source_keywords: Keywords,
    output_format: str,
) -> None:
    """Find the row of RIGHT that is the same entity as each row of LEFT, with no threshold.

    Each is a file, or a database with --table or --right-table. Without --field, every useful
    column is compared. With --output or --into, the result is not printed.
    """
    validate_destinations(link_keywords, output, left, right)
    if save_model is not None:
        validate_model_path(save_model)
    left_records, right_records = open_record_pair(
        left, right, features, right_keywords, source_keywords, print_fields=False
    )
    result = left_records.link(right_records, **link_keywords)
    _report_linkage(result, save_model)
    write_link_result(result, link_keywords, output, output_format)


@click.command()
@source_argument
@record_options
@collect_options("link_keywords", *build_flags(DeduplicateOptions))
@save_model_option
@output_options
@record_source_options
@format_option
def deduplicate(
    source: str,
    features: Keywords,
    link_keywords: Keywords,
    save_model: str | None,
    output: Keywords,
    source_keywords: Keywords,
    output_format: str,
) -> None:
    """Group the rows that are the same entity, with no threshold.

    SOURCE is a file, or a database with --table. Without --field, every useful column is
    compared. With --output or --into, the result is not printed.
    """
    validate_destinations(link_keywords, output, source)
    if save_model is not None:
        validate_model_path(save_model)
    _, records = open_records(source, features, source_keywords, print_fields=False)
    result = records.deduplicate(**link_keywords)
    _report_linkage(result, save_model)
    write_link_result(result, link_keywords, output, output_format)


def _report_linkage(result: Linkage[Any], model_path: str | None) -> None:
    """Print the field types and the summary, and save the model if there is a `model_path`."""
    fields = (f"{name}:{field_type}" for name, field_type in result.field_types.items())
    print_message(f"Fields: {', '.join(fields)}")
    print_message(result.summary())
    if model_path is not None:
        result.model.save(model_path)


COMMANDS = [link, deduplicate]
