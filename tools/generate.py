"""Rewrites every generated file: `python -m tools.generate`."""

from pathlib import Path

from sqlsim.macros import library
from sqlsim.metrics import list_metrics
from tools import recommend_files, reference, sql_files

ROOT = Path(__file__).parent.parent


def generate_files() -> dict[str, str]:
    """Return the text of each generated file, keyed by its path in the repository."""
    macros = library.build_script(
        metric for metric in list_metrics().values() if metric.is_built_in
    )
    return (
        {"queries/macros.sql": macros}
        | sql_files.generate_files()
        | recommend_files.generate_files()
        | reference.generate_files()
    )


def main() -> None:
    files = generate_files()
    for stale_file in ROOT.glob("queries/*/*.sql"):
        stale_file.unlink()
    for name, text in files.items():
        (ROOT / name).parent.mkdir(exist_ok=True)
        (ROOT / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
