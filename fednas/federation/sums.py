"""Adds up tensors from many sites: in the clear, or masked by secure aggregation.

Stages get only the total, and never one site's values. A `Term` is the request to one site, and an
`Addend` is that site's tensors with their weights. What a site sends outside any sum is listed in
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
    """Send each site its task, and return the weighted sum of the tensors that come back.

    Args:
        channel: The connection to the sites. It says whether the run uses secure aggregation.
        name: Tells this sum from the others of its stage and round.
        layout: The names and shapes of the total's tensors.
        terms: One request for each site, all of one stage and round. They are consumed lazily.
        needs_all: Whether a masked total stays masked unless every site has answered.
        in_clear: Whether to skip the masks. This is for a single site's scores, which have no sum
            to hide in.
    """
    if channel.secure and not in_clear:
        return MaskedSum(channel, name, layout).add_up(terms, needs_all)
    total = Total.empty(layout)
    for result in channel.ask(map(_unmasked_request, terms)):
        if result is not None:
            site, answer, addend = result
            total.answers[site] = answer
            if addend is not None:
                total.add(addend.tensors, addend.weights)
                total.sites.append(site)
    return total


def vector_term(task: Work, payload: bytes, layout: Layout, limit: float) -> Term:
    """Make the request for one site's part of a plain, unweighted sum.

    Args:
        task: What the site computes.
        payload: The arrays that go with the task, as safetensors.
        layout: The names and shapes of the tensors that it must send.
        limit: The largest absolute value that an honest site can send. An unmasked answer with a
            larger one is left out.
    """

    def read(_: Answer, arrays: Arrays) -> Addend:
        tensors = messages.as_tensors(arrays, layout)
        if tensors is None or not (tensors.flat.abs() <= limit).all():
            raise ValueError("its values are not finite, or not those of its images")
        return Addend.of(tensors, images=0)

    return Term(Request(task, payload, read, layout.nbytes), layout)


def _unmasked_request(term: Term) -> Request:
    """Return the term's request, changed to yield the site's index, its answer and its addend.

    The addend is None if the site withholds its values.
    """

    def read(answer: Answer, arrays: Arrays) -> tuple[int, Any, Addend | None]:
        term.check(answer)
        addend = None if answer.withheld else term.request.read(answer, arrays)
        return term.request.task.site, answer, addend

    return term.request._replace(read=read)
