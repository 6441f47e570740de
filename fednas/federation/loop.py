"""A run is a fold over rounds. Nothing here knows which method is running."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from fednas.federation.aggregation import aggregated
from fednas.federation.evaluate import evaluate
from fednas.federation.meter import SCORING_TRAFFIC, Meter
from fednas.federation.phase import Phase, largest_first
from fednas.federation.state import MACS, SECONDS, Row, Selection, Shelf, Snapshot, State
from fednas.federation.tasks import Execute, Update

PATIENCE = 3  # rounds in a row without one finite update, before a sampled run gives up
HEADLINE_SCORES = (
    "val_accuracy",
    "val_balanced_accuracy",
    "test_accuracy",
    "test_balanced_accuracy",
    "unseen_test_accuracy",
)


def federate(state: State, phase: Phase, execute: Execute, shelf: Shelf) -> Iterator[State]:
    """Yield the state after each further round."""
    while not phase.ended_by(state):
        started = time.perf_counter()
        latest, row = train_round(state.latest, phase, execute, shelf)
        history = (*state.history, row)
        state = replace(state, latest=latest, history=history, diverged=_stuck(history, phase))
        if state.round % phase.eval_every == 0 and not state.diverged:
            state = _scored(state, phase, execute, shelf)
        seconds = time.perf_counter() - started
        state = replace(_noted(state, {SECONDS: seconds}), seconds=state.seconds + seconds)
        yield state


def conclude(state: State, phase: Phase, execute: Execute, shelf: Shelf) -> State:
    """Score the last round too. Kept out of the fold, so a run that is extended forgets it."""
    if state.diverged or state.round % phase.eval_every == 0:
        return state
    started = time.perf_counter()
    state = _scored(state, phase, execute, shelf)
    return replace(state, seconds=state.seconds + time.perf_counter() - started)


def train_round(
    before: Snapshot, phase: Phase, execute: Execute, shelf: Shelf
) -> tuple[Snapshot, Row]:
    round = before.round + 1
    sampled = largest_first(phase.server.sample(phase.members, round))
    clients = phase.answering(sampled, round)
    answering = {client.index for client in clients}
    dropped = [client for client in sampled if client.index not in answering]
    personal = dict(before.personal)
    losses: list[tuple[int, float]] = []
    logged: dict[str, list[tuple[float, int]]] = defaultdict(list)
    left_out: list[str] = []
    meter = Meter(execute)

    def finite_updates() -> Iterator[Update]:
        tasks = (phase.train_task(client, before, shelf) for client in clients)
        for client, update in zip(clients, meter(tasks), strict=True):
            if not update.is_finite():
                left_out.append(client.id)
                continue
            if update.personal is not None:
                personal[client.index] = shelf.put(client.index, round, update.personal)
            losses.append((update.images, update.loss))
            for name, value in update.logged.items():
                logged[name].append((value, update.images))
            yield phase.filed(update)

    shared, server = aggregated(before, finite_updates(), phase)
    images = sum(count for count, _ in losses)
    row: Row = {
        "round": round,
        "clients": len(clients),
        **({"dropped": len(dropped)} if phase.dropout else {}),
        "left_out": left_out,
        "train_loss": sum(count * loss for count, loss in losses) / images if images else None,
        "bytes_up": meter.up,
        "bytes_down": meter.down + sum(phase.layout(client).nbytes for client in dropped),
        MACS: meter.macs,
    }
    if (model := phase.as_model(shared)) is not None:
        row |= phase.learner.describe_shared(model)
    taken = {*row, *HEADLINE_SCORES, *SCORING_TRAFFIC, SECONDS, "phase", "dropped"}
    for name, pairs in logged.items():
        row[f"logged/{name}" if name in taken else name] = fmean(*zip(*pairs, strict=True))
    return Snapshot(round, shared, personal, server), row


def _scored(state: State, phase: Phase, execute: Execute, shelf: Shelf) -> State:
    scores = evaluate(state.latest, phase, meter := Meter(execute), shelf)
    columns = {name: scores[name] for name in HEADLINE_SCORES if name in scores}
    columns |= dict(zip(SCORING_TRAFFIC, (meter.up, meter.down), strict=True))
    if MACS in (row := state.history[-1]):  # a round that the first release stored has none
        columns[MACS] = row[MACS] + meter.macs
    best, criterion = state.selected, f"val_{phase.select}"
    if best is None or phase.select == "last" or scores[criterion] > best.scores[criterion]:
        best = Selection(state.latest, scores)
    return replace(_noted(state, columns), selected=best)


def _noted(state: State, columns: Row) -> State:
    return replace(state, history=(*state.history[:-1], state.history[-1] | columns))


def _stuck(history: tuple[Row, ...], phase: Phase) -> bool:
    """Whether every client has failed, or every sampled client for several rounds."""
    if len(history[-1]["left_out"]) == len(phase.members):
        return True
    attempts = [row for row in history if row["clients"]]
    recent = attempts[-PATIENCE:]
    enough = len(recent) == PATIENCE or (len(history) == phase.rounds and recent == attempts)
    return bool(recent) and enough and all(len(r["left_out"]) == r["clients"] for r in recent)
