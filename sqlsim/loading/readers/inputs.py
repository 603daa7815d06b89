"""Classifies the `data` argument as files or in-memory data, and dispatches to a reader."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import Workspace
from sqlsim.loading.options import LoadConfig
from sqlsim.loading.raw_table import RawTable
from sqlsim.loading.readers import frames, memory
from sqlsim.loading.readers.files import InputFile, find_files, is_file
from sqlsim.loading.readers.formats import read_file
from sqlsim.results.reports import format_count

IN_MEMORY_NAME = "the data"


def resolve_inputs(data: Any, options: LoadConfig) -> list[Any]:
    """Return the `InputFile`s that `data` names, or a list of the one in-memory source.

    Documentation and empty files are skipped if there are other files.
    """
    sources = _classify_input(data)
    if options.layout == "documents" or not isinstance(sources[0], InputFile):
        return sources
    files = [file for file in sources if not file.is_documentation] or sources
    empty_names = [file.name for file in files if len(files) > 1 and file.is_empty]
    if not 0 < len(empty_names) < len(files):
        return files
    options.notes.append(
        f"Skipped {format_count(len(empty_names), 'empty file')}, such as {empty_names[0]}."
    )
    return [file for file in files if not file.is_empty]


def _classify_input(data: Any) -> list[Any]:
    """Return all the files that `data` names, or `[data]`. Raise for an unsupported type."""
    if is_file(data):
        return find_files([data])
    if isinstance(data, Mapping) or frames.is_frame(data) or frames.is_array(data):
        return [data]
    has_invalid_shape = getattr(data, "ndim", 1) not in (1, 2)
    if isinstance(data, bytes) or has_invalid_shape or not isinstance(data, Iterable):
        raise SqlsimError(
            f"Cannot load {data!r:.60}. Pass a path, a list of paths, a frame, "
            "{user: {item: rating}} or an iterable of tuples."
        )
    elements: Iterator[Any] = iter(data)
    head = list(islice(elements, 1))
    return find_files([*head, *elements]) if head and is_file(head[0]) else [chain(head, elements)]


def get_input_name(source: object) -> str:
    return source.name if isinstance(source, InputFile) else IN_MEMORY_NAME


def read_input(workspace: Workspace, source: Any, options: LoadConfig) -> RawTable:
    """Read one source from `resolve_inputs` with the reader for its type."""
    if isinstance(source, InputFile):
        return read_file(workspace, source, options)
    if frames.is_array(source):
        return frames.read_array(workspace, IN_MEMORY_NAME, source, options)
    if frames.is_frame(source):
        return frames.read_frame(workspace, source, options)
    return memory.read_python_data(workspace, IN_MEMORY_NAME, source, options)
