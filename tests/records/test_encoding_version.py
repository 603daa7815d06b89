"""A materialized table of records depends on the version of the encoding."""

from sqlsim.records import job


def test_a_table_from_an_older_encoding_is_rebuilt_once(with_table, monkeypatch):
    db = with_table(id=[1, 2], name=["C++ primer", "C# primer"])
    with monkeypatch.context() as patch:
        patch.setattr(job, "ENCODING_VERSION", "1")
        db.records("things", text="name").materialize("alike")
    assert [db.refresh("alike")[0].kind for _ in range(2)] == ["full", "unchanged"]
