"""Sanity checks of a model's scores. They need only results.json, so they serve any run."""

from collections.abc import Iterator, Mapping
from typing import Any

from fednas.errors import some_of

Scores = Mapping[str, Any]  # a run's results, or one client's part of them

# Naming one class gives a balanced accuracy of a half at most.
CLEARLY_BALANCED = 0.6
MUCH_WORSE, FEWEST_IMAGES_LOST = 0.15, 3


def of_run(results: Scores) -> Iterator[str]:
    if results["test_accuracy"] is None:
        return
    clients = [each for each in results["clients"] if "test_accuracy" in each]
    if _trivial(results, results):
        yield f"The model {_beside_majority(results)}. {_advice(results)}"
    elif trivial := [each for each in clients if _trivial(each, results)]:
        names = some_of([repr(each["id"]) for each in trivial])
        yield f"These clients do no better than naming their commonest class: {names}."
    if harmed := [f"{each['id']!r} ({_fall(each)})" for each in clients if _harmed(each)]:
        yield (
            f"Adaptation made these clients much worse: {some_of(harmed)}. keep_better=true lets "
            "validation images choose, and a lower lr adapts more gently."
        )


def of_model(results: Scores, client: int | None) -> Iterator[str]:
    """Of one client's model, or of the global one."""
    scores = results if client is None else results["clients"][client]
    if client is None and "unadapted_test_accuracy" in results:
        scores = {"test_accuracy": results["unadapted_test_accuracy"]}
        scores["majority_accuracy"] = results.get("majority_accuracy")
    if _trivial(scores, results):
        yield f"This model {_beside_majority(scores)}. {_advice(results)}"
    if client is not None and _harmed(scores):
        yield f"Adaptation made this model much worse than the global one: {_fall(scores)}."


def _advice(results: Scores) -> str:
    if results.get("tuning_kept") == "head" or results.get("selected_round") == 0:
        return "Check the labels, or add images."  # nothing was trained
    return "Check the labels, or try another lr or more rounds."


def _trivial(scores: Scores, results: Scores) -> bool:
    accuracy, majority = scores.get("test_accuracy"), scores.get("majority_accuracy")
    if accuracy is None or majority is None or accuracy == 1:
        return False
    # A run that aims at rare classes may rightly give up some plain accuracy.
    aims_at_balance = results.get("selected_by") == "balanced_accuracy"
    if aims_at_balance and (scores.get("test_balanced_accuracy") or 0) >= CLEARLY_BALANCED:
        return False
    return accuracy <= majority


def _harmed(client: Scores) -> bool:
    fall = client.get("unadapted_test_accuracy", 0) - client.get("test_accuracy", 0)
    return fall >= MUCH_WORSE and round(fall * client["test"]) >= FEWEST_IMAGES_LOST


def _beside_majority(scores: Scores) -> str:
    return (
        "does no better than naming the commonest class: it scores "
        f"{scores['test_accuracy']:.1%}, and that scores {scores['majority_accuracy']:.1%}"
    )


def _fall(client: Scores) -> str:
    return f"from {client['unadapted_test_accuracy']:.0%} to {client['test_accuracy']:.0%}"
