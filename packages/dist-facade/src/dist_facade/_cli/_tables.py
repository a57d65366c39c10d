"""Tables for the terminal."""

from collections.abc import Iterable, Sequence


def show_table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> None:
    # Every launched job would wait for these imports.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(title, overflow="fold") for title in header or ("", "")]
    columns[0].style = "bold"
    table = Table(*columns, box=None, show_header=bool(header), pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))  # As text, where `jax[tpu]` is no markup.
    Console().print(table)


def size_text(size: int | None) -> str:
    if size is None:
        return "unknown"
    from rich.filesize import decimal

    return decimal(size)
