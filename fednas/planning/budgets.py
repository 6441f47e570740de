"""Each client's budget, in multiply-accumulates an image."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle, islice

from fednas.config.settings import Settings
from fednas.data.splits import Federation
from fednas.errors import FedNASError, choose_from
from fednas.spaces.space import Space


def budgets_of(settings: Settings, federation: Federation, space: Space) -> list[int]:
    """By client. Refuses a budget that no network of the space can meet."""
    ids, given = [client.id for client in federation.clients], settings.search.budgets or (1.0,)
    if isinstance(given, Mapping):
        if unknown := sorted(given.keys() - set(ids)):
            known = choose_from(ids)
            raise FedNASError(
                f"search.budgets names {unknown[0]!r}, which is no client. Choose from {known}."
            )
        shares = [given.get(each, 1.0) for each in ids]
    elif len(given) > len(ids):
        raise FedNASError(
            f"search.budgets has {len(given)} budgets for {len(ids)} clients. Remove some."
        )
    else:
        shares = list(islice(cycle(given), len(ids)))
    budgets = [math.floor(share * space.whole_cost) for share in shares]
    if (least := space.cost(space.smallest())) > min(budgets):
        enough = math.ceil(1000 * least / space.whole_cost) / 1000
        raise FedNASError(
            f"A budget of {min(shares):g} cannot be met: the smallest network of space="
            f"{space.name} costs more. Give search.budgets of {enough:g} or more."
        )
    return budgets


def refuse_budgets_without_training(budgets: Sequence[int], unseen: frozenset[int]) -> None:
    if set(budgets) - {most for index, most in enumerate(budgets) if index not in unseen}:
        raise FedNASError(
            "unseen_clients leaves one of search.budgets without a client that trains, so its "
            "network would never be trained. Lower it, or give that budget more clients."
        )
