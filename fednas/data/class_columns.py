"""Tables with a column for each class, in which a row marks the class of its image."""

from collections.abc import Sequence
from decimal import Decimal

from fednas.data.labels import ONE_LABEL, plainly

MARKS: dict[str | Decimal, bool] = {
    **dict.fromkeys((Decimal(1), "yes", "y", "x"), True),
    **dict.fromkeys((Decimal(0), "no", "n", ""), False),
}


def is_marked(cell: str) -> bool | None:
    """None for what is neither yes nor no, such as -1 for "uncertain"."""
    return MARKS.get(plainly(cell))


def marked_class(cells: dict[str, str]) -> tuple[str, str | None]:
    """From one row's cells by class: its class, or else the fault."""
    marks = {name: is_marked(cell) for name, cell in cells.items()}
    if odd := [name for name, mark in marks.items() if mark is None]:
        return "", f"{odd[0]!r} holds {cells[odd[0]]!r:.60}, which is neither 0 nor 1"
    marked = [name for name, mark in marks.items() if mark]
    if len(marked) > 1:
        return "", f"it has several labels, {' and '.join(map(repr, marked))}"
    return (marked[0], None) if marked else ("", "no class is marked")


def exclusive_and_all(columns: dict[str, Sequence[str]]) -> tuple[list[str], list[str]]:
    """The columns that together give each row one class, if any do; and all that are yes or no."""
    flags: dict[str, list[bool]] = {}
    for name, cells in columns.items():
        if name and all(is_marked(cell) is not None for cell in set(cells)):
            marked = set(filter(is_marked, set(cells)))
            flags |= {name: [cell in marked for cell in cells]} if marked else {}
    names = list(flags)
    for start in range(len(names)):  # side by side, as another column may be 0 or 1 too
        counts = [0] * len(flags[names[start]])
        for end, name in enumerate(names[start:], start + 1):
            counts = [count + flag for count, flag in zip(counts, flags[name], strict=True)]
            if max(counts) > 1:
                break
            if min(counts) == 1 and end - start > 1:
                return names[start:end], names
    return [], names


def label_advice(columns: dict[str, Sequence[str]]) -> str | None:
    """For a table that has no column of labels."""
    exclusive, flags = exclusive_and_all(columns)
    if exclusive:
        return f"It has a column for each class, so set {setting(exclusive)}."
    if len(flags) > 2:
        return (
            f"Its columns {', '.join(map(repr, flags)):.200} say yes or no, and give some images "
            f"several labels or none. {ONE_LABEL} dataset.columns.label takes a column's name, or "
            "a list with one for each class."
        )
    return None


def setting(names: Sequence[str]) -> str:
    shown = (repr(name) if set(name) & set(",[]") else name for name in names)
    return f'"dataset.columns.label=[{",".join(shown)}]"'
