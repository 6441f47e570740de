"""Labels, sites, groups and splits in named columns: of a table, of arrays or of a dataset."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from fednas.data.faults import listed, some
from fednas.data.labels.annotations import SPLIT_NAMES, Entry
from fednas.data.labels.combinations import ONE_LABEL
from fednas.data.labels.spelling import SPREADSHEET_ERROR, is_yes
from fednas.data.listing.sheet import folded
from fednas.data.reader import Reader
from fednas.errors import FedNASError
from fednas.options import Options

ID = "(id|uid|no|nr|num|number|code|name)"
# The optional roles, each with the names by which the data itself marks its column.
OPTIONAL = {
    "client": f"(client|site|hospital|center|centre|institution){ID}?",
    "group": f"group|mrn|(patient|subject|participant){ID}?|(.*patient|.*subject|lesion|case){ID}",
    "split": f"split|(is|in)({'|'.join(SPLIT_NAMES)})(set)?",
}

Roles = dict[str, tuple[str, ...]]  # the columns in use. A label has several if each is a class
Cells = Mapping[str, Sequence[str]]  # by column
log = logging.getLogger(__name__)


class Columns(Options):
    """The name of each. None ignores an optional one, and leaves the others to the reader."""

    label: str | tuple[str, ...] | None = None
    client: str | None = "client"
    group: str | None = "group"
    split: str | None = "split"

    def among(
        self,
        reader: Reader,
        names: Sequence[str],
        first: Callable[[str], str],
        chosen: Mapping[str, Sequence[str]],
        key: Callable[[str], str] = str,
    ) -> Roles:
        """`first` gives a column's first value. The reader has `chosen` some roles' columns."""
        roles, settings = {}, self.model_dump()
        for role, given in settings.items():
            asked = chosen.get(role) or ([given] if isinstance(given, str) else given or ())
            found = [[name for name in names if key(name) == key(each)] for each in asked]
            if twice := [each for each in found if len(each) > 1]:
                raise FedNASError(f"{len(twice[0])} columns are called {twice[0][0]!r}. Keep one.")
            if found and all(found):
                roles[role] = tuple(name for (name,) in found)
            elif role not in OPTIONAL or given not in (None, role):
                lacks = f"no column {asked[found.index([])]!r}" if asked else f"no evident {role}"
                raise FedNASError(
                    f"There is {lacks} among {list(names)!r:.300}. Set dataset.columns.{role}=NAME"
                    f"{', or =[NAME,NAME,…] for a column for each class' * (role == 'label')}."
                )
        for role in OPTIONAL:
            if role not in roles and settings[role] and not reader.legacy:
                used = {name for each in roles.values() for name in each}
                roles |= _marked(role, [name for name in names if name not in used], first)
        return roles

    def entries(
        self, reader: Reader, roles: Roles, cells: Cells, places: Sequence[str], fix: str
    ) -> list[Entry]:
        """Each has its row as its source. The rows that are faulty are refused together."""
        classes = roles["label"] if len(roles["label"]) > 1 else ()
        columns = [(r, cells[name]) for r in roles for name in roles[r] if name not in classes]
        needed = {role for role, its in columns if role not in OPTIONAL or any(its)}
        for role in OPTIONAL.keys() & roles.keys() - needed:
            if getattr(self, role) != role:
                reader.refuse(f"{roles[role][0]!r} is empty. Remove dataset.columns.{role}.")
        entries, faults, problem = [], [], cache(_problem)
        for row, place in enumerate(places):
            record = {role: its[row] for role, its in columns}
            split = SPLIT_NAMES.get(record.get("split", "").strip().lower(), "")
            filled = needed - ({"group", "client"} if split in ("val", "test") else {"group"})
            problems = [problem(r, its[row], r in filled, reader.legacy) for r, its in columns]
            if classes:
                record["label"], fault = _marked_class({name: cells[name][row] for name in classes})
                problems.append(fault)
            if any(problems):
                faults.append(f"{place}: {'; '.join(filter(None, problems))}.")
            facts = (record.get(role, "") for role in ("label", "client", "group"))
            entries.append(Entry._make((row, *facts, split)))
        if faults:
            fix = ONE_LABEL if any("several labels" in each for each in faults) else fix
            raise FedNASError(f"These rows cannot be used:\n{listed(faults, '  ')}\n{fix}")
        return entries


def split_names(name: str, cells: Sequence[str]) -> Sequence[str]:
    """The column as it is, unless it says yes or no, as is_test does."""
    marks = {cell: mark for cell in set(cells) if (mark := is_yes(cell)) is not None}
    if not any(marks) or any(cell.lower() in SPLIT_NAMES for cell in set(cells)):
        return cells
    said = list({split for word, split in SPLIT_NAMES.items() if word in name.lower()})
    if len(said) != 1:
        raise FedNASError(
            f"{name!r} holds 0 and 1, and its name does not say which split 1 is. Call it "
            "is_test or is_train, or write train, val and test in it."
        )
    other = "test" if said[0] == "train" else "train"
    return [cell if cell not in marks else said[0] if marks[cell] else other for cell in cells]


def _marked(role: str, names: Sequence[str], first: Callable[[str], str]) -> Roles:
    """The column that says by itself that it has this role. A split's values tell too."""
    found = [
        name
        for name in names
        if re.fullmatch(OPTIONAL[role], folded(name))
        or (role == "split" and first(name).lower() in SPLIT_NAMES)
    ]
    # is_valid marks validation images for some, and usable images for others.
    if len(found) > 1 or "isvalid" in map(folded, found):
        raise FedNASError(
            f"{some(found)} may name each image's {role}. Choose one, as with "
            f"dataset.columns.{role}={found[0]}, or none with dataset.columns.{role}=null."
        )
    if found:
        log.info("The %s is %r. dataset.columns.%s=null passes it over.", role, found[0], role)
    return {role: (found[0],)} if found else {}


def _problem(role: str, cell: str, needed: bool, legacy: bool) -> str:
    if not cell:
        return f"the {role} is empty" if needed else ""
    if role == "split" and cell.strip().lower() not in SPLIT_NAMES:
        return f"the split {cell!r:.60} is not train, val or test"
    if not legacy and SPREADSHEET_ERROR.fullmatch(cell):
        return f"the {role} is {cell}: an error, or a formula whose value was never saved"
    if not legacy and re.search("[\x00-\x08\r\n]", cell):
        return f"the {role} {cell!r:.60} holds a line break or a control character"
    return ""


def _marked_class(cells: dict[str, str]) -> tuple[str, str]:
    """From one row's cells by class: its class, or else the fault."""
    if odd := [name for name, cell in cells.items() if is_yes(cell) is None]:
        return "", f"{odd[0]!r} holds {cells[odd[0]]!r:.60}, which is neither 0 nor 1"
    marked = [name for name, cell in cells.items() if is_yes(cell)]
    if len(marked) > 1:
        return "", f"it has several labels, {' and '.join(map(repr, marked))}"
    return (marked[0], "") if marked else ("", "no class is marked")
