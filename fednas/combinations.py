"""Settings that are each valid, and together make no sense."""

from collections.abc import Iterator

from fednas.errors import FedNASError
from fednas.learners.search import SearchLearner
from fednas.settings import Settings, locate


def refuse_nonsense(settings: Settings) -> None:
    for problem in _problems(settings):
        raise FedNASError(problem)


def _problems(settings: Settings) -> Iterator[str]:
    mode, model, baseline = settings.mode.name, settings.model.name, settings.baseline.name
    learner = settings.baseline.learner_class
    searches = issubclass(learner, SearchLearner)
    given = settings.genotype is not None

    if learner.only_personalized and mode != "personalized":
        yield f"baseline={baseline} gives each client its own model. Add mode=personalized."
    if baseline == "random" and (given or mode == "retrain"):
        yield "baseline=random draws its own genotype. Remove it, or genotype= and mode=retrain."
    if baseline == "random" and model != "derived":
        yield f"baseline=random trains a derived network. Remove model={model}."

    if mode == "retrain":
        if not given:
            yield "mode=retrain needs a genotype, such as genotype=FedNAS_V1 or genotype=RUN_DIR."
        if searches and model not in ("supernet", "derived"):
            yield f"mode=retrain trains the genotype's network. Remove model={model}."
        return

    if searches and model != "supernet":
        yield f"baseline={baseline} searches a supernet. For model={model}, add baseline=fedavg."
    if not searches and model == "supernet":
        yield f"baseline={baseline} has no step for α. Remove model=supernet, or the baseline."
    if given and model != "derived":
        yield (
            f"A genotype has no use with model={model}. To train it, use mode=retrain, "
            "or model=derived with a baseline such as fedavg."
        )
    if not given and model == "derived" and baseline != "random":
        yield "model=derived needs a genotype, such as genotype=FedNAS_V1."
    groups = locate(settings.search.target).channel_groups
    if not searches and settings.search.name != "dense":
        yield f"baseline={baseline} does not search. Remove search={settings.search.name}."
    if searches and settings.model.channels % groups:
        yield f"search={settings.search.name} needs model.channels to be a multiple of {groups}."
