"""Expands paths, directories, patterns and archives to files, and opens them."""

import codecs
import glob
import io
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from compression import bz2, gzip, lzma, zstd
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any

from sqlsim.errors import SqlsimError, format_suggestion
from sqlsim.loading.options import MAX_LINE_BYTES
from sqlsim.results.progress import open_progress_bar

type ChunkReader = Callable[[], str]  # returns the next chunk of whole lines, and "" at the end

CHUNK_SIZE = 1 << 20  # in characters for text, and otherwise in bytes
OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}

# A file may unpack to the allowance plus the ratio times its size. Tables compress 3 to 30 times.
UNPACKED_BYTES_ALLOWANCE = 100_000_000
MAX_COMPRESSION_RATIO = 200

_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)

# Names of files and directories that other programs leave beside the data.
_AUXILIARY_NAME = re.compile(
    r"""(?x)
    \..* | __MACOSX | Thumbs\.db | desktop\.ini
    | _(SUCCESS|temporary|(common_|spark_)?metadata|(committed|started)_.*) | .*_\$folder\$
    | .*\.(_COPYING_|crdownload|part|tmp)  # incomplete copies
    | ~\$.* | .*~ | .*\.bak  # lock files and backups
    """
)
_PREFIX_SIZE = 64  # bytes
_DOCUMENTATION_NAME = re.compile(r"(?i)(readme|licen[cs]e)(\.\w+)?")


@dataclass(frozen=True)
class InputFile:
    """A path, a `member` of the archive at a path, or an open stream."""

    name: str
    source: Path | IO[Any]
    root: Path | None = None  # the directory that the caller passed, or else its parent
    member: str | None = None

    @property
    def compression_suffix(self) -> str:
        suffix = PurePath(self.name.lower()).suffix
        return suffix if suffix in OPENERS else ""

    @property
    def suffix(self) -> str:
        return PurePath(self.name.lower().removesuffix(self.compression_suffix)).suffix

    @property
    def is_documentation(self) -> bool:
        """Whether the file is a README or a licence."""
        return bool(_DOCUMENTATION_NAME.fullmatch(PurePath(self.name).name))

    @cached_property
    def _prefix(self) -> bytes | None:
        """The first bytes, or None for a stream or a pipe, which can be read only once."""
        if not (isinstance(self.source, Path) and self.source.is_file()):
            return None
        with self.open_binary() as stream:
            return stream.read(_PREFIX_SIZE)

    @property
    def is_empty(self) -> bool:
        """Whether the file has only whitespace or an empty JSON array."""
        if self._prefix is None or len(self._prefix) == _PREFIX_SIZE:
            return False
        return self._prefix.removeprefix(codecs.BOM_UTF8).strip() in (b"", b"[]")

    @property
    def is_parquet(self) -> bool:
        """Whether the file is Parquet. Hive and Athena write it without an extension."""
        return self.suffix in (".parquet", ".pq") or (self._prefix or b"").startswith(b"PAR1\x15")

    @contextmanager
    def open_binary(self) -> Iterator[IO[bytes]]:
        """Yield a stream of the decompressed bytes, and show the progress of reading it."""
        try:
            with ExitStack() as stack:
                stream: Any = self.source
                size = None
                if self.member:
                    stream = stack.enter_context(_open_archive_member(stream, self.member))
                elif isinstance(stream, Path):
                    size = stream.stat().st_size if stream.is_file() else None
                    stream = stack.enter_context(stream.open("rb"))
                elif isinstance(stream.read(0), str):
                    stream = io.BytesIO(stream.read().encode())
                advance = stack.enter_context(open_progress_bar(f"Reading {self.name}", size))
                stream = compressed = _CountingReader(stream, advance)
                if self.compression_suffix:
                    decompressed = stack.enter_context(OPENERS[self.compression_suffix](compressed))
                    stream = _CountingReader(
                        decompressed,
                        lambda _: _validate_unpacked_size(
                            self.name, compressed.byte_count, stream.byte_count
                        ),
                    )
                yield io.BufferedReader(stream, CHUNK_SIZE)
        except _READ_ERRORS as error:
            reason = getattr(error, "strerror", None) or error
            raise SqlsimError(f"Cannot read {self.name}: {reason}.") from error

    @contextmanager
    def open_text(self, encoding: str | None) -> Iterator[ChunkReader]:
        """Yield a reader of decoded chunks, with every line end converted to LF.

        A chunk ends within a line only if that line exceeds `MAX_LINE_BYTES`.
        """
        encoding = None if isinstance(self.source, io.TextIOBase) else encoding
        try:
            with self.open_binary() as stream:
                text = io.TextIOWrapper(stream, encoding or "utf-8-sig")

                def read_chunk() -> str:
                    chunk = text.read(CHUNK_SIZE) + text.readline(MAX_LINE_BYTES)
                    if "\0" in chunk:
                        raise self._build_encoding_error(encoding)
                    return chunk

                yield read_chunk
        except UnicodeError as error:
            raise self._build_encoding_error(encoding) from error

    def _build_encoding_error(self, encoding: str | None) -> SqlsimError:
        hint = "Name its encoding, as in encoding='cp1252' or encoding='utf-16'."
        if encoding:
            hint = "Name its own encoding, or save all the files as UTF-8."
        return SqlsimError(
            f"{self.name} is not {encoding or 'UTF-8'} text. {hint} A file that is not text "
            "needs its extension, such as .parquet, .xlsx, .zip or .gz."
        )


class _CountingReader(io.RawIOBase):
    """Wraps a stream without closing it, and passes the size of each read to `on_read`."""

    def __init__(self, stream: IO[bytes], on_read: Callable[[int], None]) -> None:
        self._stream, self._on_read, self.byte_count = stream, on_read, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        self.byte_count += len(data)
        self._on_read(len(data))
        return len(data)


def _validate_unpacked_size(name: str, compressed_size: int, unpacked_size: int) -> None:
    """Raise if the ratio of the two sizes indicates a decompression bomb."""
    if unpacked_size > UNPACKED_BYTES_ALLOWANCE + MAX_COMPRESSION_RATIO * compressed_size:
        raise SqlsimError(
            f"{name} unpacks to more than the limit of {UNPACKED_BYTES_ALLOWANCE // 10**6} MB "
            f"plus {MAX_COMPRESSION_RATIO} times its size. If you trust it, unpack it first."
        )


def list_archive_members(path: Path, name: str) -> list[str]:
    """Return the sorted file names in a .zip, after validating its unpacked size."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
    except _READ_ERRORS as error:
        raise SqlsimError(f"Cannot read {name}: {error}.") from error
    _validate_unpacked_size(name, path.stat().st_size, sum(member.file_size for member in members))
    return sorted(member.filename for member in members)


@contextmanager
def _open_archive_member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive:
        try:
            stream = archive.open(name)
        except RuntimeError as error:  # it needs a password, or a method that Python lacks
            raise zipfile.BadZipFile(
                "it is encrypted or uses an unsupported compression method, so unpack it first"
            ) from error
        with stream:
            yield stream


def is_file(data: object) -> bool:
    """Return whether `data` is a path or an open stream."""
    return isinstance(data, str | os.PathLike | io.IOBase)


def find_files(sources: Iterable[Any]) -> list[InputFile]:
    """Convert paths, patterns, streams and "-" (standard input) to `InputFile`s."""
    files = []
    for source in sources:
        if not is_file(source):
            raise SqlsimError(f"A list of paths cannot also hold {source!r}. Load it separately.")
        if isinstance(source, io.IOBase):
            stream: Any = source
            files.append(InputFile(str(getattr(stream, "name", "the stream")), stream))
        elif source == "-":
            files.append(InputFile("standard input", getattr(sys.stdin, "buffer", sys.stdin)))
        else:
            files += _expand_path(os.fspath(source))
    return files


def _expand_path(name: str) -> list[InputFile]:
    """Return the file `name`, or the sorted data files of a directory, archive or pattern."""
    try:
        path = Path(name).expanduser()
        for archive in filter(_is_archive, (path, *path.parents)):
            return _find_archive_files(archive, path.relative_to(archive).as_posix())
        if name and path.exists() and not path.is_dir():
            return [InputFile(str(path), path, path.parent)]
        if (path / "_delta_log").is_dir():
            raise SqlsimError(
                f"{name} is a Delta table, whose old files hold deleted rows. Export it."
            )
        root = next(candidate for candidate in (path, *path.parents) if candidate.is_dir())
        pattern = str(
            Path(glob.escape(str(root)), "**" if path is root else path.relative_to(root))
        )
        matches = map(Path, glob.glob(pattern, recursive=True) if name else ())  # noqa: PTH207
        paths = sorted(
            match for match in matches if match.is_file() and _is_data_path(match.relative_to(root))
        )
        if paths:
            file_lists = (
                _find_archive_files(match, ".")
                if _is_archive(match)
                else [InputFile(str(match), match, root)]
                for match in paths
            )
            return [file for files in file_lists for file in files]
        if name and path.is_dir():
            raise SqlsimError(f"The directory {name!r} holds no files. Check the path.")
        hint = format_suggestion(
            path.name, (candidate.name for candidate in path.parent.glob("*.*"))
        )
    except OSError, ValueError, RuntimeError:
        hint = ""
    raise SqlsimError(f"There is no file at {name[:200]!r}.{hint or ' Check the path.'}")


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def _is_data_path(relative_path: PurePath) -> bool:
    """Return whether no part of `relative_path` is a hidden, temporary or metadata name."""
    return not any(map(_AUXILIARY_NAME.fullmatch, relative_path.parts))


def _find_archive_files(archive: Path, member_path: str) -> list[InputFile]:
    """Return the members at `member_path`: a directory, a file, a pattern, or "." for all."""
    members = [
        name
        for name in list_archive_members(archive, str(archive))
        if _is_data_path(PurePosixPath(name))
    ]
    matches = {"": members} if member_path == "." else _match_members(members, member_path)
    if not any(matches.values()):
        listing = ", ".join(map(repr, members[:20])) or "nothing"
        raise SqlsimError(f"{archive} has no file at {member_path!r}. It holds {listing}.")
    # An archive often wraps its files in a directory, which `within` may omit.
    outermost = min(matches, key=len)
    if not all(directory.startswith(outermost) for directory in matches):
        paths = " or ".join(repr(directory + member_path) for directory in list(matches)[:5])
        raise SqlsimError(f"In {archive}, {member_path!r} could be {paths}. Pass the full path.")
    return [InputFile(f"{archive}/{name}", archive, archive, name) for name in matches[outermost]]


def _match_members(names: Iterable[str], pattern: str) -> dict[str, list[str]]:
    """Map each directory prefix to the members that match `pattern` relative to it."""
    patterns = (pattern, f"{pattern}/**", glob.escape(pattern))
    matches: dict[str, list[str]] = {}
    for name in names:
        parts = PurePosixPath(name).parts
        for depth in range(len(parts)):
            if any(map(PurePosixPath(*parts[depth:]).full_match, patterns)):
                matches.setdefault("".join(f"{part}/" for part in parts[:depth]), []).append(name)
                break
    return matches
