"""What a refresh records in `sqlsim_tables.digest`, so that the next one can skip work."""

import json
from dataclasses import dataclass

FORMAT_VERSION = 2  # 0.1.0 and 0.2.0 wrote other digests, and no "format" key


@dataclass(frozen=True)
class RefreshState:
    input_digests: dict[str, str]  # by the input's name; empty after a build in place
    table_digest: int | None  # of the table's own rows; None after a build in place
    entity_count: int
    version_digest: str | None = None  # of the value of the definition's version query
    moved_list_count: int = 0  # lists that were rewritten since the table was written in order

    def to_json(self) -> str:
        stored = {
            "format": FORMAT_VERSION,
            "inputs": self.input_digests,
            "table": self.table_digest,
            "entities": self.entity_count,
            "version": self.version_digest,
            "moved": self.moved_list_count,
        }
        return json.dumps(stored)

    @classmethod
    def from_json(cls, text: str | None) -> RefreshState | None:
        """Parse `text`. Return None if another release wrote it, which forces a full refresh."""
        stored = json.loads(text or "{}")
        if stored.get("format") != FORMAT_VERSION:
            return None
        return cls(
            input_digests=stored["inputs"],
            table_digest=stored["table"],
            entity_count=stored["entities"],
            version_digest=stored["version"],
            moved_list_count=stored["moved"],
        )
