"""Finds and parses the columns that hold each image's label, site, group and split.

They may be those of a table, of arrays or of a Hugging Face dataset. A column's role is what it
holds: "label", "client" (the site), "group" (such as the patient), "split", and "path" or "image".
An `Entry` is one image's values of those roles, as text. `reader` holds the `dataset.*` settings,
and `reader.legacy` is true for an old stored run, whose data is checked less strictly.
"""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from fednas.data.faults import format_lines, format_names
from fednas.data.labels.annotations import SPLIT_NAMES, Entry
from fednas.data.labels.combinations import ONE_LABEL_ADVICE
from fednas.data.labels.spelling import SPREADSHEET_ERROR, parse_yes_no
from fednas.data.listing.sheet import fold_header
from fednas.data.reader import Reader
from fednas.errors import FedNASError
from fednas.options import Options

ID = "(id|uid|no|nr|num|number|code|name)"
# The optional roles, each with a pattern for the headers by which its column is recognised.
OPTIONAL = {
    "client": f"(client|site|hospital|center|centre|institution){ID}?",
    "group": f"group|mrn|(patient|subject|participant){ID}?|(.*patient|.*subject|lesion|case){ID}",
    "split": f"split|(is|in)({'|'.join(SPLIT_NAMES)})(set)?",
}

# The names of each role's columns. "label" has several if there is a column for each class.
Roles = dict[str, tuple[str, ...]]
Cells = Mapping[str, Sequence[str]]  # each column's cells, by its name
log = logging.getLogger(__name__)


class Columns(Options):
    """The `dataset.columns.*` settings: the name of the column for each role.

    None turns an optional role off. For a required role, it lets the reader find the column.
    """

    label: str | tuple[str, ...] | None = None
    client: str | None = "client"
    group: str | None = "group"
    split: str | None = "split"

    def resolve_roles(
        self,
        reader: Reader,
        names: Sequence[str],
        first_value: Callable[[str], str],
        detected: Mapping[str, Sequence[str]],
        normalise: Callable[[str], str] = str,
    ) -> Roles:
        """Decide which of the data's columns has which role, or raise if one is missing.

        Args:
            reader: Holds the settings.
            names: The names of all of the data's columns.
            first_value: Gives a column's first value, by which a split column is recognised.
            detected: The columns that the reader has found for some roles. They take the place of
                these settings.
            normalise: Brings a column's name to the form in which names are compared.
        """
        settings = self.model_dump()
        roles = {}
        for role, setting in settings.items():
            configured = [setting] if isinstance(setting, str) else setting
            wanted = detected.get(role) or configured or ()
            matches = [_matching_columns(names, name, normalise) for name in wanted]
            if matches and all(matches):
                roles[role] = tuple(name for (name,) in matches)
            elif role not in OPTIONAL or setting not in (None, role):
                if wanted:
                    lack = f"no column {wanted[matches.index([])]!r}"
                else:
                    lack = f"no evident {role}"
                fix = f"Set dataset.columns.{role}=NAME"
                if role == "label":
                    fix += ", or =[NAME,NAME,…] for a column for each class"
                raise FedNASError(f"There is {lack} among {list(names)!r:.300}. {fix}.")
        for role in OPTIONAL:
            if role not in roles and settings[role] and not reader.legacy:
                used = {name for columns in roles.values() for name in columns}
                unused = [name for name in names if name not in used]
                roles |= _recognise_column(role, unused, first_value)
        return roles

    def parse_rows(
        self, reader: Reader, roles: Roles, cells: Cells, row_names: Sequence[str], fix: str
    ) -> list[Entry]:
        """Turn each row into an entry, or raise one error that lists all bad rows.

        Args:
            reader: Holds the settings.
            roles: Which columns hold what.
            cells: The text of those columns.
            row_names: How an error names each row, such as "row 7".
            fix: The advice that ends such an error.

        Returns:
            The entries. Each one's `source` is its row's position.
        """
        class_columns = roles["label"] if len(roles["label"]) > 1 else ()
        columns = []  # the others, each as its role and its cells
        for role, names in roles.items():
            columns += [(role, cells[name]) for name in names if name not in class_columns]
        roles_in_use = {role for role, column in columns if role not in OPTIONAL or any(column)}
        for role in OPTIONAL.keys() & (roles.keys() - roles_in_use):
            if getattr(self, role) != role:  # the user has named this column
                reader.refuse(f"{roles[role][0]!r} is empty. Remove dataset.columns.{role}.")

        check_cell = cache(_cell_problem)
        entries = []
        bad_rows = []
        for row, row_name in enumerate(row_names):
            record = {role: column[row] for role, column in columns}
            split = SPLIT_NAMES.get(record.get("split", "").strip().lower(), "")
            may_be_empty = {"group", "client"} if split in ("val", "test") else {"group"}
            required = roles_in_use - may_be_empty
            problems = [
                check_cell(role, column[row], role in required, reader.legacy)
                for role, column in columns
            ]
            if class_columns:
                marks = {name: cells[name][row] for name in class_columns}
                record["label"], problem = _marked_class(marks)
                problems.append(problem)
            if any(problems):
                bad_rows.append(f"{row_name}: {'; '.join(filter(None, problems))}.")
            label, client, group = (record.get(role, "") for role in ("label", "client", "group"))
            entries.append(Entry(row, label, client, group, split))
        if bad_rows:
            if any("several labels" in line for line in bad_rows):
                fix = ONE_LABEL_ADVICE
            raise FedNASError(f"These rows cannot be used:\n{format_lines(bad_rows, '  ')}\n{fix}")
        return entries


def to_split_names(name: str, cells: Sequence[str]) -> Sequence[str]:
    """Convert a yes-or-no column such as is_test to split names. Any other stays as it is.

    Args:
        name: The column's name, which tells the split that "yes" stands for.
        cells: Its cells.
    """
    answers = {cell: parse_yes_no(cell) for cell in set(cells)}
    answers = {cell: answer for cell, answer in answers.items() if answer is not None}
    if not any(answers) or any(cell.lower() in SPLIT_NAMES for cell in set(cells)):
        return cells
    named_splits = {split for word, split in SPLIT_NAMES.items() if word in name.lower()}
    if len(named_splits) != 1:
        raise FedNASError(
            f"{name!r} holds 0 and 1, and its name does not say which split 1 is. Call it "
            "is_test or is_train, or write train, val and test in it."
        )
    (yes_split,) = named_splits
    no_split = "test" if yes_split == "train" else "train"
    split_of = {cell: yes_split if answer else no_split for cell, answer in answers.items()}
    return [split_of.get(cell, cell) for cell in cells]


def _matching_columns(
    names: Sequence[str], wanted: str, normalise: Callable[[str], str]
) -> list[str]:
    """List the column names that equal `wanted` once normalised, and refuse more than one."""
    matches = [name for name in names if normalise(name) == normalise(wanted)]
    if len(matches) > 1:
        raise FedNASError(f"{len(matches)} columns are called {matches[0]!r}. Keep one.")
    return matches


def _recognise_column(role: str, names: Sequence[str], first_value: Callable[[str], str]) -> Roles:
    """Find an optional role's column by its header, or for a split also by its first value.

    Args:
        role: "client", "group" or "split".
        names: The columns that have no role yet.
        first_value: Gives a column's first value.

    Returns:
        The role with its column, or nothing if none fits. An unclear case is an error.
    """
    candidates = [
        name
        for name in names
        if re.fullmatch(OPTIONAL[role], fold_header(name))
        or (role == "split" and first_value(name).lower() in SPLIT_NAMES)
    ]
    if not candidates:
        return {}
    # is_valid marks validation images for some, and usable images for others.
    if len(candidates) > 1 or "isvalid" in map(fold_header, candidates):
        raise FedNASError(
            f"{format_names(candidates)} may name each image's {role}. Choose one, as with "
            f"dataset.columns.{role}={candidates[0]}, or none with dataset.columns.{role}=null."
        )
    log.info("The %s is %r. To ignore it, set dataset.columns.%s=null.", role, candidates[0], role)
    return {role: (candidates[0],)}


def _cell_problem(role: str, cell: str, required: bool, legacy: bool) -> str:
    """Say what is wrong with one cell, or return "" if nothing is.

    Args:
        role: What the cell's column holds, such as "label".
        cell: Its text.
        required: Whether an empty cell is a problem.
        legacy: Whether to accept spreadsheet errors and control characters, as old runs did.
    """
    if not cell:
        return f"the {role} is empty" if required else ""
    if role == "split" and cell.strip().lower() not in SPLIT_NAMES:
        return f"the split {cell!r:.60} is not train, val or test"
    if not legacy and SPREADSHEET_ERROR.fullmatch(cell):
        return f"the {role} is {cell}: an error, or a formula whose value was never saved"
    if not legacy and re.search("[\x00-\x08\r\n]", cell):
        return f"the {role} {cell!r:.60} holds a line break or a control character"
    return ""


def _marked_class(cells: dict[str, str]) -> tuple[str, str]:
    """Find the one class that a row marks, in a table with a yes-or-no column for each class.

    Args:
        cells: The row's cell in each of those columns, by the class's name.

    Returns:
        The class and "", or else "" and what is wrong with the row.
    """
    for name, cell in cells.items():
        if parse_yes_no(cell) is None:
            return "", f"{name!r} holds {cell!r:.60}, which is neither 0 nor 1"
    marked = [name for name, cell in cells.items() if parse_yes_no(cell)]
    if len(marked) > 1:
        return "", f"it has several labels, {' and '.join(map(repr, marked))}"
    if not marked:
        return "", "no class is marked"
    return marked[0], ""
