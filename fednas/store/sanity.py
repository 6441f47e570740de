"""Warns of models whose scores suggest that something went wrong.

A model is "trivial" if it scores no better than always predicting the commonest class. A client is
"harmed" if adapting the global model to its images has lowered its accuracy a lot. These checks
need only a run's `results` (its results.json), so they serve any stored run.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from fednas.errors import some_of

Scores = Mapping[str, Any]  # a run's results, or one client's entry in them

# Always predicting one class gives a balanced accuracy of a half at most.
CLEARLY_BALANCED = 0.6
# A harmed client has lost at least this much accuracy, and at least this many test images.
MIN_ACCURACY_LOST = 0.15
MIN_IMAGES_LOST = 3


def run_warnings(results: Scores) -> Iterator[str]:
    """Yield the warnings about a whole run: of trivial models, and of harmed clients."""
    if results["test_accuracy"] is None:
        return
    clients = [client for client in results["clients"] if "test_accuracy" in client]
    if _is_trivial(results, results):
        yield f"The model {_describe_trivial(results)}. {_advice(results)}"
    elif trivial := [repr(client["id"]) for client in clients if _is_trivial(client, results)]:
        names = some_of(trivial)
        yield f"These clients do no better than always predicting their commonest class: {names}."
    harmed = [
        f"{client['id']!r} ({_describe_drop(client)})" for client in clients if _is_harmed(client)
    ]
    if harmed:
        yield (
            f"Adaptation made these clients much worse: {some_of(harmed)}. keep_better=true lets "
            "validation images choose, and a lower lr adapts more gently."
        )


def model_warnings(results: Scores, client: int | None) -> Iterator[str]:
    """Yield the warnings about one model of a run.

    Args:
        results: The run's results.
        client: The index of the client whose model it is, or None for the global model.
    """
    if client is not None:
        scores = results["clients"][client]
    elif "unadapted_test_accuracy" in results:  # a personalized run's main score is of other models
        scores = {
            "test_accuracy": results["unadapted_test_accuracy"],
            "majority_accuracy": results.get("majority_accuracy"),
        }
    else:
        scores = results
    if _is_trivial(scores, results):
        yield f"This model {_describe_trivial(scores)}. {_advice(results)}"
    if client is not None and _is_harmed(scores):
        drop = _describe_drop(scores)
        yield f"Adaptation made this model much worse than the global one: {drop}."


def _advice(results: Scores) -> str:
    """Return the sentence that tells the user what to try when a run's model is trivial."""
    if results.get("tuning_kept") == "head" or results.get("selected_round") == 0:
        return "Check the labels, or add images."  # nothing was trained
    return "Check the labels, or try another lr or more rounds."


def _is_trivial(scores: Scores, results: Scores) -> bool:
    """Tell whether a model's test accuracy is no higher than that of the commonest class.

    Args:
        scores: The model's scores: the run's, or one client's.
        results: The whole run's results, which say by what measure its model was selected.
    """
    accuracy, majority = scores.get("test_accuracy"), scores.get("majority_accuracy")
    if accuracy is None or majority is None or accuracy == 1:
        return False
    # A run that aims at rare classes may rightly give up some plain accuracy.
    aims_at_balance = results.get("selected_by") == "balanced_accuracy"
    if aims_at_balance and (scores.get("test_balanced_accuracy") or 0) >= CLEARLY_BALANCED:
        return False
    return accuracy <= majority


def _is_harmed(client: Scores) -> bool:
    """Tell from a client's scores whether its adapted model is much worse than the global one."""
    drop = client.get("unadapted_test_accuracy", 0) - client.get("test_accuracy", 0)
    return drop >= MIN_ACCURACY_LOST and round(drop * client["test"]) >= MIN_IMAGES_LOST


def _describe_trivial(scores: Scores) -> str:
    """Return the part of a warning that compares a trivial model with the commonest class."""
    return (
        "does no better than always predicting the commonest class: it scores "
        f"{scores['test_accuracy']:.1%}, and that scores {scores['majority_accuracy']:.1%}"
    )


def _describe_drop(client: Scores) -> str:
    """Return a client's test accuracy before and after adaptation, as "from 80% to 55%"."""
    return f"from {client['unadapted_test_accuracy']:.0%} to {client['test_accuracy']:.0%}"
