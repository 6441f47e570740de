"""Parses `dataset.rename`, and detects class names that mean "no class" or that nearly match.

A "key" is a name whose case and separators `normalise_name` has made uniform. A "holder"
is a site or a split that has a class. `rename` is the user's setting, as (old, new) pairs. A name
that it maps to itself is "confirmed": the user has said that it is a class of its own.
"""

import json
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, combinations
from typing import Annotated, Any

from pydantic import BeforeValidator

from fednas.data.faults import format_lines, format_names
from fednas.data.labels.spelling import NUMBER, normalise_name
from fednas.errors import FedNASError

# What labelling tools and people call the images that have no class yet, in normalised form.
# "unknown", "other" and "none" are not among them, as those are often classes.
UNLABELLED = re.compile(
    r"no(label|tag|class|annotation)s?|(un|not|non)(label+ed|tagged|annotated|sorted|categori[sz]ed)"
)
LEADING_NUMBER = re.compile(r"^[0-9]+[\s_.)-]*(?=[^\W\d_]{2})")
SHORTEST_MISSPELT = 5  # letters. Shorter words often differ by one

Renames = tuple[tuple[str, str], ...]  # each old name with its new one
ClassesBySite = Mapping[str, Collection[str]]


def _parse_renames(value: Any) -> Any:
    """Validate `dataset.rename`, and convert it to sorted (old, new) pairs, or None if empty.

    It may be the text {old:new,…}, JSON, a mapping or pairs. The text is parsed here because
    Hydra's own grammar would take 007 for a number.
    """
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, str) and re.fullmatch(r"\{.*\}", value):
        entries = filter(str.strip, value[1:-1].split(","))
        value = [[name.strip(" '\"") for name in entry.split(":")] for entry in entries]
    if isinstance(value, Mapping):
        value = list(value.items())
    if value is None:
        return None
    if not isinstance(value, list | tuple) or not all(map(_is_pair_of_names, value)):
        raise ValueError("should be {old:new,old:new}, in quotes if your shell would expand that")
    pairs = {tuple(unicodedata.normalize("NFC", str(name)) for name in pair) for pair in value}
    if len({old for old, _ in pairs}) < len(pairs):
        raise ValueError("gives a class two new names")
    return sorted(pairs) or None


def _is_pair_of_names(pair: Any) -> bool:
    """Tell whether this is a list or tuple of two names, each an int or a non-empty string."""
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2
    return is_pair and all(isinstance(name, str | int) and name != "" for name in pair)


RenameSetting = Annotated[Renames | None, BeforeValidator(_parse_renames)]


def format_rename_setting(rename: Renames | None, additions: Mapping[str, str]) -> str:
    """Write a `dataset.rename=…` argument for a user to paste into a shell.

    Args:
        rename: The renames in force, which it keeps.
        additions: Further renames, from old to new name, which apply after those.
    """
    names = {old: additions.get(new, new) for old, new in rename or ()} | dict(additions)
    if any(re.search(r"""[,:'"]""", name) for name in (*names, *names.values())):
        return shlex.quote(f"dataset.rename={json.dumps(names, ensure_ascii=False)}")
    entries = ",".join(f"{old}:{new}" for old, new in names.items())
    return shlex.quote(f"dataset.rename={{{entries}}}")


def means_no_class(name: str) -> bool:
    """Tell whether a label, such as "unlabeled" or "no_tag", marks images that have no class."""
    return bool(UNLABELLED.fullmatch(normalise_name(name)))


def require_matching_classes(
    classes_by_site: ClassesBySite, rename: Renames | None = None, may_be_disjoint: bool = False
) -> None:
    """Refuse sites that seem to call the same classes by different names.

    Names that differ only in case or separators are one class, and pass.

    Args:
        classes_by_site: Each site's class names, after its `dataset.rename`.
        rename: The `dataset.rename` in force. A name that it maps to itself is accepted as it is.
        may_be_disjoint: Whether the user has said that sites may share no class. A site that
            numbers its classes where others name them is refused even so.
    """
    refuse_near_matches(classes_by_site, rename)
    keys = {
        site: set(map(normalise_name, names)) for site, names in classes_by_site.items() if names
    }
    holders = _holders_by_key(classes_by_site)
    numbered = {site for site in keys if all(map(NUMBER.fullmatch, keys[site]))}
    if len(keys) < 2 or numbered == keys.keys():  # one numbering, of which each site has a part
        return
    confirmed = _confirmed_keys(rename)
    isolated = []
    for site, site_keys in keys.items():
        shares_no_class = all(len(holders[key]) == 1 for key in site_keys)
        is_accepted = bool(site_keys & confirmed) or (may_be_disjoint and site not in numbered)
        if shares_no_class and not is_accepted:
            isolated.append(site)
    if isolated:
        lines = [f"{site!r} has {format_names(classes_by_site[site])}." for site in isolated]
        first_classes = [min(classes_by_site[site]) for site in isolated]
        confirmation = format_rename_setting(rename, {name: name for name in first_classes})
        raise FedNASError(
            f"These sites share no class with any other:\n{format_lines(lines, '  ')}\n"
            "If they call the same classes by other names, merge those with "
            f"dataset.rename={{OLD:NEW}}. If their classes really differ, say so with "
            f"{confirmation}."
        )


def refuse_near_matches(classes_by_holder: ClassesBySite, rename: Renames | None = None) -> None:
    """Refuse classes with nearly the same name, such as dog and dogs, and suggest a merge.

    They are accepted if one site or split has both, or if the user has confirmed them.

    Args:
        classes_by_holder: The class names of each site, or of each split.
        rename: The `dataset.rename` in force.
    """
    holders = _holders_by_key(classes_by_holder)
    confirmed = _confirmed_keys(rename)
    names = {normalise_name(name): name for name in sorted(chain(*classes_by_holder.values()))}

    merges: dict[str, str] = {}
    for family in _similar_keys(names):
        if not any(holders[first] & holders[second] for first, second in combinations(family, 2)):
            shortest_first = sorted(family - confirmed, key=lambda key: (len(key), key))
            merges |= {names[key]: names[shortest_first[0]] for key in shortest_first[1:]}
    if not merges:
        return
    for old in merges:  # 2_dogs joins dogs, which may itself join dog
        while merges[old] in merges:
            merges[old] = merges[merges[old]]

    def describe(name: str) -> str:
        """Name a class with the sites or splits that have it."""
        return f"{name!r} in {format_names(holders[normalise_name(name)])}"

    lines = [f"{describe(old)} and {describe(new)}" for old, new in merges.items()]
    raise FedNASError(
        f"These classes have nearly the same name:\n{format_lines(lines, '  ')}\nMerge them with "
        f"{format_rename_setting(rename, merges)}. If they really differ, keep them with "
        f"{format_rename_setting(rename, {old: old for old in merges})}."
    )


def _similar_keys(names: Mapping[str, str]) -> list[set[str]]:
    """Gather the classes whose names differ only by a leading number, a plural or one letter.

    Args:
        names: Each class's name, by its key.

    Returns:
        Sets of keys. They may overlap, and a class with no similar one is a set by itself.
    """
    stems = {key: normalise_name(LEADING_NUMBER.sub("", name)) for key, name in names.items()}
    all_stems = set(stems.values())
    families = defaultdict(set)
    for key, stem in stems.items():
        for form in all_stems.intersection(_shorter_forms(stem)):
            families[form].add(key)
    return list(families.values())


def _holders_by_key(classes_by_holder: Mapping[str, Iterable[str]]) -> dict[str, set[str]]:
    """Map each normalised class name to the sites or splits that have that class."""
    holders = defaultdict(set)
    for holder, names in classes_by_holder.items():
        for name in names:
            holders[normalise_name(name)].add(holder)
    return holders


def _confirmed_keys(rename: Renames | None) -> set[str]:
    """Return the normalised names of the classes that `dataset.rename` maps to themselves."""
    return {normalise_name(old) for old, new in rename or () if old == new}


def _shorter_forms(stem: str) -> Iterator[str]:
    """Yield a word, its possible singulars, and its forms with one inner letter dropped.

    So "tumour" yields "tumor", among others.
    """
    yield stem
    for plural, singular in (("s", ""), ("es", ""), ("ies", "y")):
        if re.search(rf"[^\W\d_]{{2}}{plural}$", stem):
            yield stem.removesuffix(plural) + singular
    if len(stem) > SHORTEST_MISSPELT:
        inner = [index for index in range(1, len(stem) - 1) if stem[index].isalpha()]
        yield from (stem[:index] + stem[index + 1 :] for index in inner)
