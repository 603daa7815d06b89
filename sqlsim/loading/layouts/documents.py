"""The documents layout: each text is a user, whose ratings are its word counts."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sqlsim.errors import SqlsimError
from sqlsim.execution.workspace import Workspace
from sqlsim.loading.options import LoadConfig
from sqlsim.loading.readers import formats, memory
from sqlsim.loading.readers.files import InputFile
from sqlsim.loading.staging import ID_ROLES, RatingColumns
from sqlsim.results.reports import format_count
from sqlsim.sources.words import split_words

_INPUT_NAME = "the documents"

type Document = tuple[Any, Counter[str]]  # (id, word counts)


def parse_documents(
    workspace: Workspace, sources: Sequence[Any], options: LoadConfig
) -> RatingColumns:
    """Parse all `sources` as (document id, word, count) rows."""
    options.reject_column_options()
    seen_ids: set[str | None] = set()
    empty_ids = []

    def iter_word_counts() -> Iterator[tuple[Any, str, int]]:
        for id, word_counts in _iter_documents(sources, options):
            if memory.to_cell_text(id) in seen_ids:
                raise SqlsimError(f"Two documents have the id {id!r}. Rename one of them.")
            seen_ids.add(memory.to_cell_text(id))
            if not word_counts:
                empty_ids.append(id)
            yield from ((id, word, count) for word, count in word_counts.items())

    roles = (*ID_ROLES, "rating")
    raw_table = memory.read_rows(workspace, _INPUT_NAME, roles, iter_word_counts())
    if empty_ids:
        documents = format_count(len(empty_ids), "document")
        options.notes.append(f"Found no words in {documents}, such as {empty_ids[0]!r}.")
    return RatingColumns(
        _INPUT_NAME,
        dict(zip(roles, raw_table.columns, strict=True)),
        lambda row, role: "A document",
        text_columns=[ID_ROLES[index] for index in raw_table.text_columns],
        empty_document_ids=[text for id in empty_ids if (text := memory.to_cell_text(id))],
    )


def _iter_documents(sources: Sequence[Any], options: LoadConfig) -> Iterator[Document]:
    """Yield each document. A file's id is its path relative to the sources' common directory."""
    files = [source for source in sources if isinstance(source, InputFile)]
    roots = [os.path.abspath(file.root) for file in files if file.root]  # noqa: PTH100
    common_root = os.path.commonpath(roots) if roots else None
    for source in sources:
        if not isinstance(source, InputFile):
            yield from _iter_python_documents(source)
            continue
        if len(sources) == 1 and source.suffix in (".csv", ".tsv", ".jsonl", ".ndjson"):
            raise SqlsimError(
                f"{source.name} is a table, and would become one document. To compare its rows, "
                "open it as records and name its column of text."
            )
        with source.open_text(options.encoding) as read_chunk:
            if source.suffix == ".json":
                yield from _iter_python_documents(formats.parse_json(source.name, read_chunk))
                continue
            id = (
                os.path.relpath(source.name, common_root) if source.root else Path(source.name).name
            )
            word_counts = Counter(
                word for chunk in iter(read_chunk, "") for word in split_words(chunk)
            )
        yield id, word_counts


def _iter_python_documents(data: Any) -> Iterator[Document]:
    """Yield the documents of `{id: text}`, a pandas Series or an iterator of (id, text)."""
    if isinstance(data, Mapping) or hasattr(data, "iat"):  # a pandas Series has `iat`
        entries = data.items()
    else:
        entries = data if isinstance(data, Iterator) else [data]
    for entry in entries:
        match entry:
            case tuple([id, str(text)]):
                yield id, Counter(split_words(text))
            case tuple([id, blank]) if memory.to_cell_text(blank) is None:
                yield id, Counter()
            case _:
                raise SqlsimError(f"Documents are text files or {{id: text}}, not {entry!r:.60}.")
