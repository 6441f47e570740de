"""Detects multi-label data: labels that list several classes, as "cyst|solid" does."""

from collections import Counter
from collections.abc import Collection

from fednas.data.labels.spelling import NUMBER

ONE_LABEL_ADVICE = (
    "An image has one label. Keep the images that have just one, or ask a question with one "
    "answer, such as whether a certain finding is present."
)
LIST_SEPARATORS = "|;,"
WEAK_SEPARATORS = "+/& "  # these occur in ordinary names too


def find_multi_labels(classes: Collection[str]) -> list[str]:
    """Return those of a dataset's class names that seem to list several classes."""
    for separator in LIST_SEPARATORS + WEAK_SEPARATORS:
        if multi_labels := _lists_with_separator(classes, separator):
            return multi_labels
    return []


def _lists_with_separator(classes: Collection[str], separator: str) -> list[str]:
    """Return the class names that seem to be lists of classes with this separator.

    A separator alone proves nothing, as in "Carcinoma, NOS". The other names must confirm it.
    """
    items = {name: _split_items(name, separator) for name in classes}
    if any(len(set(parts)) < len(parts) for parts in items.values()):
        return []  # such as Gleason's 3+3: no list names a label twice
    item_sets = {name: frozenset(parts) for name, parts in items.items() if parts}
    set_counts = Counter(item_sets.values())
    all_items = frozenset().union(*item_sets.values())
    single_items = {item for item in all_items if frozenset([item]) in set_counts}

    made_of_classes = []  # a|b, where a and b are classes too
    reordered = []  # a|b, where b|a is a class too
    extending = []  # a|b|c, where a or a|b is a class too
    for name, item_set in item_sets.items():
        if len(item_set) < 2:
            continue
        if item_set <= single_items:
            made_of_classes.append(name)
        if set_counts[item_set] > 1:
            reordered.append(name)
        if item_set & single_items or any(item_set - {item} in set_counts for item in item_set):
            extending.append(name)

    evident = []
    if separator == ",":  # which may be a decimal point
        evident = [name for name in made_of_classes + reordered if not NUMBER.fullmatch(name)]
    elif separator in LIST_SEPARATORS:
        evident = extending + reordered
    if evident:
        return evident
    # Weaker evidence: there are more combinations than items, and many extend another class.
    if len(set_counts) > len(all_items) and 3 * len(extending) >= len(set_counts):
        return extending
    return []


def _split_items(name: str, separator: str) -> list[str]:
    """Split a name into its non-empty items, without the brackets and quotes of a Python list."""
    items = (item.strip(" []{}'\"") for item in name.split(separator))
    return [item for item in items if item]
