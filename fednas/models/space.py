"""The DARTS search space: which operations exist, and which edges a cell has.

A cell is a graph whose nodes are numbered, and an edge leads from a source to any later node. The
architecture parameters α have a row for each of `EDGES`. A genotype keeps two edges per node.
"""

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
INPUTS = 2  # of a cell
NODES = (2, 3, 4, 5)  # nodes 0 and 1 are the cell's inputs
EDGES_PER_NODE = 2  # in a genotype
EDGES = tuple((source, node) for node in NODES for source in range(node))  # as (source, target)


def is_user_operation(operation: object) -> bool:
    """Tell whether an operation is a user's, which is named by its code as `module:function`."""
    return isinstance(operation, str) and bool(re.fullmatch(r"\w+(\.\w+)*:\w+", operation))


def module_name(operation: str) -> str:
    """Turn an operation's name into a name for its module, in which PyTorch allows no dot."""
    return operation.replace(".", "_")


def edge_name(source: int, node: int) -> str:
    """Name the edge from node `source` to node `node`, such as "0_2"."""
    return f"{source}_{node}"


def rows_into(node: int) -> slice:
    """Return the rows of α whose edges end in `node`, in the order of their sources."""
    first = EDGES.index((0, node))
    return slice(first, first + node)
