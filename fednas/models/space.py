"""The DARTS search space: which operations exist, and which edges a cell has."""

import re

ZERO = "none"
IDENTITY = "skip_connect"
OPERATIONS = (
    ZERO,
    "max_pool_3x3",
    "avg_pool_3x3",
    IDENTITY,
    "sep_conv_3x3",
    "sep_conv_5x5",
    "dil_conv_3x3",
    "dil_conv_5x5",
)

CELL_KINDS = ("normal", "reduce")
INPUTS = 2
NODES = (2, 3, 4, 5)  # nodes 0 and 1 are the cell's inputs
EDGES_PER_NODE = 2  # in a genotype
EDGES = tuple((source, node) for node in NODES for source in range(node))  # the rows of α


def is_own(operation: object) -> bool:
    """An operation of the user's own is named by its code, as `module:function`."""
    return isinstance(operation, str) and bool(re.fullmatch(r"\w+(\.\w+)*:\w+", operation))


def module_name(operation: str) -> str:
    """PyTorch allows no dot in one."""
    return operation.replace(".", "_")


def edge_name(source: int, node: int) -> str:
    return f"{source}_{node}"


def rows_into(node: int) -> slice:
    """The rows of α whose edges end in `node`, in the order of their sources."""
    first = EDGES.index((0, node))
    return slice(first, first + node)
