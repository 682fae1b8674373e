"""Prints results as Markdown tables."""

from collections.abc import Iterable, Sequence


def print_row(cells: Iterable[str]) -> None:
    """Prints one row, and flushes it so that a long benchmark shows its progress."""
    print("|", " | ".join(cells), "|", flush=True)


def print_header(columns: Sequence[str]) -> None:
    """Starts a table whose rows are printed as they are measured."""
    print_row(columns)
    print("|---" * len(columns) + "|")


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a whole table."""
    print_row(columns)
    print_row(["---"] * len(columns))
    for row in rows:
        print_row(row)
