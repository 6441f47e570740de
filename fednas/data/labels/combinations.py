"""Labels that list several classes, as "cyst|solid" does."""

from collections import Counter
from collections.abc import Collection

from fednas.data.labels.spelling import NUMBER

ONE_LABEL = (
    "An image has one label. Keep the images that have just one, or ask a question with one "
    "answer, such as whether a certain finding is present."
)
LIST_MARKS, JOINING_MARKS = "|;,", "+/& "  # the latter occur in ordinary names too


def combinations(classes: Collection[str]) -> list[str]:
    """A mark alone proves nothing, as in "Carcinoma, NOS". The other labels must bear it out."""
    for mark in LIST_MARKS + JOINING_MARKS:
        # Also of a list as Python or JSON writes it.
        parts = {n: [p for each in n.split(mark) if (p := each.strip(" []{}'\""))] for n in classes}
        if any(len(set(each)) < len(each) for each in parts.values()):
            continue  # such as Gleason's 3+3: no list names a label twice
        sets = {name: frozenset(each) for name, each in parts.items() if each}
        times, words = Counter(sets.values()), frozenset().union(*sets.values())
        several = {name: each for name, each in sets.items() if len(each) > 1}
        alone = {word for word in words if frozenset([word]) in times}
        joined = [name for name, each in several.items() if each <= alone]
        reordered = [name for name, each in several.items() if times[each] > 1]
        longer = [n for n, s in several.items() if s & alone or any(s - {w} in times for w in s)]
        if mark == ",":  # which may be a decimal point
            evident = [name for name in joined + reordered if not NUMBER.fullmatch(name)]
        else:
            evident = longer + reordered if mark in LIST_MARKS else []
        if evident or (len(times) > len(words) and 3 * len(longer) >= len(times)):
            return evident or longer
    return []
