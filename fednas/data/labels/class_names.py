"""Class names that mean no class, or that sites spell too differently to be merged unasked."""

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

from fednas.data.faults import listed, some
from fednas.data.labels.spelling import NUMBER, plain
from fednas.errors import FedNASError

# What labelling tools and people call the images that have no class yet, as `plain` spells it.
# "unknown", "other" and "none" are not among them, as those are often classes.
UNLABELLED = re.compile(
    r"no(label|tag|class|annotation)s?|(un|not|non)(label+ed|tagged|annotated|sorted|categori[sz]ed)"
)
LEADING_NUMBER = re.compile(r"^[0-9]+[\s_.)-]*(?=[^\W\d_]{2})")
SHORTEST_MISSPELT = 5  # letters. Shorter words often differ by one

Renames = tuple[tuple[str, str], ...]  # each old name with its new one
ClassesBySite = Mapping[str, Collection[str]]


def _as_pairs(value: Any) -> Any:
    """Read {old:new,…}, JSON or a mapping. Hydra's own grammar would take 007 for a number."""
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
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2
    return is_pair and all(isinstance(name, str | int) and name != "" for name in pair)


RenameSetting = Annotated[Renames | None, BeforeValidator(_as_pairs)]


def rename_setting(rename: Renames | None, additions: Mapping[str, str]) -> str:
    """Write the `dataset.rename` that does both, for a user to paste into a shell."""
    names = {old: additions.get(new, new) for old, new in rename or ()} | dict(additions)
    if any(re.search(r"""[,:'"]""", name) for name in (*names, *names.values())):
        return shlex.quote(f"dataset.rename={json.dumps(names, ensure_ascii=False)}")
    entries = ",".join(f"{old}:{new}" for old, new in names.items())
    return shlex.quote(f"dataset.rename={{{entries}}}")


def means_no_class(name: str) -> bool:
    return bool(UNLABELLED.fullmatch(plain(name)))


def require_matching_classes(
    classes_by_site: ClassesBySite, rename: Renames | None = None, may_be_disjoint: bool = False
) -> None:
    """Refuse sites that seem to call the same classes by different names.

    Names that differ only in case or separators are one class, and pass.

    Args:
        classes_by_site: Each site's class names, after its `dataset.rename`.
        rename: The `dataset.rename` in force. A name that it maps to itself is meant as it stands.
        may_be_disjoint: Whether the user has said that sites may share no class. A site that
            numbers its classes where others name them is refused even so.
    """
    refuse_near_matches(classes_by_site, rename)
    keys = {site: set(map(plain, names)) for site, names in classes_by_site.items() if names}
    holders = _holders(classes_by_site)
    numbered = {site for site in keys if all(map(NUMBER.fullmatch, keys[site]))}
    if len(keys) < 2 or numbered == keys.keys():  # one numbering, of which each site has a part
        return
    meant = _meant(rename)
    isolated = [
        site
        for site in keys
        if all(len(holders[key]) == 1 and key not in meant for key in keys[site])
        and (site in numbered or not may_be_disjoint)
    ]
    if isolated:
        lines = [f"{site!r} has {some(classes_by_site[site])}." for site in isolated]
        firsts = [min(classes_by_site[site]) for site in isolated]
        raise FedNASError(
            f"These sites share no class with any other:\n{listed(lines, '  ')}\nIf they call the "
            "same classes by other names, merge those with dataset.rename={OLD:NEW}. If their "
            f"classes really differ, say so with {rename_setting(rename, {n: n for n in firsts})}."
        )


def refuse_near_matches(classes_by_holder: ClassesBySite, rename: Renames | None = None) -> None:
    """Refuse names such as dog and dogs, unless one site or split has both, or they are meant."""
    holders, meant = _holders(classes_by_holder), _meant(rename)
    names = {plain(name): name for name in sorted(chain(*classes_by_holder.values()))}
    families = defaultdict(set)
    stems = {key: plain(LEADING_NUMBER.sub("", name)) for key, name in names.items()}
    present = set(stems.values())
    for key, stem in stems.items():
        for form in present.intersection(_shorter_forms(stem)):
            families[form].add(key)

    merges: dict[str, str] = {}
    for family in families.values():
        if not any(holders[a] & holders[b] for a, b in combinations(family, 2)):
            shortest_first = sorted(family - meant, key=lambda key: (len(key), key))
            merges |= {names[key]: names[shortest_first[0]] for key in shortest_first[1:]}
    if not merges:
        return
    for old in merges:  # 2_dogs joins dogs, which may itself join dog
        while merges[old] in merges:
            merges[old] = merges[merges[old]]

    def described(name: str) -> str:
        return f"{name!r} in {some(holders[plain(name)])}"

    lines = [f"{described(old)} and {described(new)}" for old, new in merges.items()]
    raise FedNASError(
        f"These classes have nearly the same name:\n{listed(lines, '  ')}\nMerge them with "
        f"{rename_setting(rename, merges)}. If they really differ, keep them with "
        f"{rename_setting(rename, {old: old for old in merges})}."
    )


def _holders(classes_by_holder: Mapping[str, Iterable[str]]) -> dict[str, set[str]]:
    holders = defaultdict(set)
    for holder, names in classes_by_holder.items():
        for name in names:
            holders[plain(name)].add(holder)
    return holders


def _meant(rename: Renames | None) -> set[str]:
    return {plain(old) for old, new in rename or () if old == new}


def _shorter_forms(stem: str) -> Iterator[str]:
    """Itself, its singular, and itself without one inner letter, as tumor is of tumour."""
    yield stem
    for plural, singular in (("s", ""), ("es", ""), ("ies", "y")):
        if re.search(rf"[^\W\d_]{{2}}{plural}$", stem):
            yield stem.removesuffix(plural) + singular
    if len(stem) > SHORTEST_MISSPELT:
        inner = [at for at in range(1, len(stem) - 1) if stem[at].isalpha()]
        yield from (stem[:at] + stem[at + 1 :] for at in inner)
