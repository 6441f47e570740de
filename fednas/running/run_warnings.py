"""Collect the warnings that a run stores in results.json, and log them.

`results` is the contents of results.json. `ended` lists each stage (phase) of the run with its
final state, in order. A site is one client.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fednas.console import IN_SUMMARY
from fednas.errors import choose_from
from fednas.federation import coverage
from fednas.federation.federated import Federated
from fednas.federation.stage import Stage
from fednas.federation.state import State
from fednas.inference.card import licence_warnings
from fednas.planning.plan import Plan
from fednas.store import sanity

EndedStages = Sequence[tuple[Stage, State]]
CHANGED_CODE = "Your own code changed during this run, so its earlier rounds ran with other code."
NO_COMMON_MODEL = (
    "With these settings, part of each network stays with the client that trains it, so there is "
    "no whole common one. mode=global makes one."
)
HOW_TO_CATCH_UP = "repeat `fednas serve` without --deadline, while they run `fednas join` again"

log = logging.getLogger(__name__)


def collect_warnings(
    plan: Plan, ended: EndedStages, results: dict[str, Any], code_changed: bool
) -> list[str]:
    """Log and return the warnings about a run's data, scores, stages and sites.

    Args:
        plan: The run's settings and clients.
        ended: Each stage with its final state.
        results: The run's results, so far without warnings.
        code_changed: Whether the user's own code was edited during the run.
    """
    about_scores = [
        *sanity.run_warnings(results),
        *_unscored_warnings(results, plan.roster.simulated),
    ]
    warnings = [*plan.roster.warnings, *about_scores]
    for stage, state in ended:
        warnings += stage.warnings(state)
    if plan.settings.secure_aggregation:
        warnings += _lost_round_warnings(ended)
    warnings += licence_warnings(results.get("hub_weights", {}))
    if withheld := results.get("withheld_scores"):
        warnings.append(
            f"The sites' scores leave out {choose_from(withheld)}: too few test images for a "
            "figure of one site. A real site sets that number with --min-images."
        )
    if unserved := [client["id"] for client in results["clients"] if client.get("unserved")]:
        warnings.append(
            f"These clients have only test images, and get no model: {choose_from(unserved)}. "
            f"{NO_COMMON_MODEL}"
        )
    if code_changed:
        warnings.append(CHANGED_CODE)
    for warning in warnings:
        # The command prints warnings about the scores beside those scores, in its summary.
        log.warning("%s", warning, extra={IN_SUMMARY: warning in about_scores})
    return warnings


def _lost_round_warnings(ended: EndedStages) -> Iterator[str]:
    """Yield a warning for each stage in which absent sites left too few for a secure sum."""
    for stage, state in ended:
        if isinstance(stage, Federated) and stage.learner.has_global_model:
            lost = [row for row in state.history if row.get("absent") and row["clients"] < 2]
            if lost:
                yield (
                    f"In {len(lost)} of the {state.round} rounds of the {stage.name} phase, fewer "
                    "than two sites answered, so secure aggregation let no update through. More "
                    "rounds, with the sites present, make up for that."
                )


def _unscored_warnings(results: Mapping[str, Any], simulated: bool) -> Iterator[str]:
    """Yield a warning if some sites were not scored. Unless `simulated`, it says how to mend it."""
    unscored = results.get(coverage.UNSCORED)
    if not unscored:
        return
    warning = f"These sites were not scored: {choose_from(unscored)}. No pooled score covers them."
    accuracy = results[coverage.PARTIAL].get("test_accuracy")
    if accuracy is not None:
        warning += f" The others alone have a test accuracy of {accuracy:.2%}."
    if not simulated:
        warning += f" To score them and give them their model, {HOW_TO_CATCH_UP}."
    yield warning
