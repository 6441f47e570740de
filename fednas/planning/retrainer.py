"""What trains the derived network after a search whose learner is the user's own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fednas.config.settings import Settings
from fednas.errors import ClientError
from fednas.federation.phase import Phase
from fednas.federation.worker import Worker
from fednas.learners.ditto import Local
from fednas.learners.search import SearchLearner, SearchRules
from fednas.learners.supervised import Learner
from fednas.seeding import CPU

# What a SearchLearner replaces in order to search. A subclass's versions serve the search too.
SEARCH_HOOKS = [name for name in vars(SearchLearner) if name in dir(Learner) and name[0] != "_"]


def plain_retrainer(settings: Settings) -> type[Learner]:
    return Learner if settings.retrain.share_weights else Local


def own_retrainer(settings: Settings, rules: SearchRules) -> Callable[..., Learner] | None:
    """The subclass without its search, if it changes anything else, such as the loss."""
    learner = settings.baseline.learner()
    kind, plain = settings.baseline.learner_class, plain_retrainer(settings)
    own = (each for each in kind.__mro__ if each not in SearchLearner.__mro__)
    hooks = {name for each in own for name in vars(each) if name in dir(Learner) and name[0] != "_"}
    if hooks <= set(SEARCH_HOOKS):
        return None
    unsearching = {name: getattr(Learner, name) for name in SEARCH_HOOKS}
    assert isinstance(learner, partial)
    return partial(
        type(kind.__name__, (kind, plain), unsearching), **learner.keywords, search=rules
    )


def first_step_fault(phase: Phase) -> str | None:
    """Why the phase cannot train two images. A search's own hooks may well ask for its α."""
    client = phase.federation.clients[0]
    try:
        task = phase.train_task(client, phase.initial_state().latest, None)  # type: ignore[arg-type]
        Worker(CPU).perform(replace(task, client=replace(client, train=client.train[:2])))
    except (ClientError, AttributeError, TypeError) as error:
        return str(error.__cause__ or error)
    return None
