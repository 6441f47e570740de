"""The one operation that adds up what sites send: in the clear, or under masks.

Stages get the total, and never one site's values. What a site sends outside any sum is listed in
`study/disclosure.py`.
"""

from collections.abc import Iterable
from typing import Any

from fednas.federation.channel import Channel, Request
from fednas.federation.masked_sum import MaskedSum
from fednas.federation.total import Term, Total
from fednas.site import messages
from fednas.site.addend import Addend
from fednas.site.messages import Answer, Arrays, Work
from fednas.tensors import Layout


def add_up(
    channel: Channel,
    name: str,
    layout: Layout,
    terms: Iterable[Term],
    *,
    needs_all: bool = False,
    in_clear: bool = False,
) -> Total:
    """Ask sites for their addends, and add them.

    Args:
        name: Tells this sum from the others of its stage and round.
        layout: The tensors of the total.
        terms: One for each site, all of one stage and round. They are taken as they are needed.
        needs_all: Whether masked values stay masked unless every site has answered.
        in_clear: For a single site's scores, which have no sum to hide in.
    """
    if channel.secure and not in_clear:
        return MaskedSum(channel, name, layout).add_up(terms, needs_all)
    total = Total.empty(layout)
    for result in channel.ask(map(_in_clear, terms)):
        if result is not None:
            site, answer, addend = result
            total.answers[site] = answer
            if addend is not None:
                total.add(addend.tensors, addend.weights)
                total.sites.append(site)
    return total


def vector_term(task: Work, payload: bytes, layout: Layout, limit: float) -> Term:
    """Make the term of a task whose values have weight 1, and lie within ±limit."""

    def read(_: Answer, arrays: Arrays) -> Addend:
        tensors = messages.as_tensors(arrays, layout)
        if tensors is None or not (tensors.flat.abs() <= limit).all():
            raise ValueError("its values are not finite, or not those of its images")
        return Addend.of(tensors, images=0)

    return Term(Request(task, payload, read, layout.nbytes), layout)


def _in_clear(term: Term) -> Request:
    def read(answer: Answer, arrays: Arrays) -> tuple[int, Any, Addend | None]:
        term.check(answer)
        addend = None if answer.withheld else term.request.read(answer, arrays)
        return term.request.task.site, answer, addend

    return term.request._replace(read=read)
