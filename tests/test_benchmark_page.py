"""`python -m benchmarks --write` changes one table of the page, and nothing else."""

from pathlib import Path

import pytest


@pytest.fixture
def page(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks import page

    return page


def test_a_table_has_two_digits_and_no_empty_column(page):
    rows = [{"job": "a", "seconds": 0.00343, "peer_seconds": 12345.0}, {"job": "b", "seconds": 0.0999, "note": ""}]
    assert page.table(rows).splitlines() == [
        "| Job | Time | Peer's time |",
        "|---|---|---|",
        "| a | 3.4 ms | 12,000 s |",
        "| b | 0.1 s |  |",
    ]


def test_a_table_replaces_only_its_own_and_stands_in_order(page):
    text = "# Title\n\nWords.\n\n## Method\n\nMore.\n"
    for machine, title, table in ("GPU", "B", "old"), ("CPU", "B", "slow"), ("GPU", "A", "first"), ("GPU", "B", "new"):
        text = page.with_table(text, machine, title, table, "AB")
    expected = "# Title|Words.|## Method|More.|## GPU|### A|first|### B|new|## CPU|### B|slow\n"
    assert text == expected.replace("|", "\n\n")
