"""Helpers that several test modules of records share."""

import sqlsim


def open_records(data, **options):
    return sqlsim.connect().records(data, **options)


def match_greedily(pairs):
    """Return the greedy matching of (id, match_id) pairs that are sorted best first."""
    matches, used_ids = {}, set()
    for id, match_id in pairs:
        if id not in matches and match_id not in used_ids:
            matches[id] = match_id
            used_ids.add(match_id)
    return sorted(matches.items())
