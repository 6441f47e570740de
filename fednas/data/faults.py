"""Many faults in one message, so that they can be put right in one go."""

from collections.abc import Sequence

MOST_LISTED = 20


def listed(faults: Sequence[str], indent: str = "") -> str:
    more = [f"... and {len(faults) - MOST_LISTED:,} more."] if len(faults) > MOST_LISTED else []
    return "\n".join(indent + line for line in (*faults[:MOST_LISTED], *more))
