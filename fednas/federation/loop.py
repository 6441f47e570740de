"""A run is a fold over rounds. Nothing here knows which method is running."""

import time
from collections.abc import Iterator
from dataclasses import replace

from fednas.federation.evaluate import evaluate
from fednas.federation.phase import Phase, largest_first
from fednas.federation.state import Row, Selection, Shelf, Snapshot, State
from fednas.federation.tasks import Execute, Update

PATIENCE = 3  # rounds in a row without one finite update, before a sampled run gives up
HEADLINE_SCORES = (
    "val_accuracy",
    "val_balanced_accuracy",
    "test_accuracy",
    "test_balanced_accuracy",
)


def federate(state: State, phase: Phase, execute: Execute, shelf: Shelf) -> Iterator[State]:
    """Yield the state after each further round."""
    while state.round < phase.rounds and not state.diverged:
        started = time.perf_counter()
        latest, row = train_round(state.latest, phase, execute, shelf)
        history = (*state.history, row)
        state = replace(state, latest=latest, history=history, diverged=_stuck(history, phase))
        if state.round % phase.eval_every == 0 and not state.diverged:
            state = _scored(state, phase, execute, shelf)
        state = replace(state, seconds=state.seconds + time.perf_counter() - started)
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
    clients = largest_first(phase.server.sample(phase.federation.clients, round))
    personal = dict(before.personal)
    losses: list[tuple[int, float]] = []
    left_out: list[str] = []

    def finite_updates() -> Iterator[Update]:
        tasks = (phase.train_task(client, before, shelf) for client in clients)
        for client, update in zip(clients, execute(tasks), strict=True):
            if not update.is_finite():
                left_out.append(client.id)
                continue
            if update.personal is not None:
                personal[client.index] = shelf.put(client.index, round, update.personal)
            losses.append((update.images, update.loss))
            yield update

    average = phase.server.aggregate(before.shared, finite_updates(), round)
    shared = phase.learner.server_step(before.shared, average)
    images = sum(count for count, _ in losses)
    traffic = sum(phase.layout(client).nbytes for client in clients)
    row = {
        "round": round,
        "clients": len(clients),
        "left_out": left_out,
        "train_loss": sum(count * loss for count, loss in losses) / images if images else None,
        "bytes_up": traffic,
        "bytes_down": traffic,
    }
    return Snapshot(round, shared, personal), row | phase.learner.describe_shared(shared)


def _scored(state: State, phase: Phase, execute: Execute, shelf: Shelf) -> State:
    scores = evaluate(state.latest, phase, execute, shelf)
    row = state.history[-1] | {name: scores[name] for name in HEADLINE_SCORES if name in scores}
    best, criterion = state.selected, f"val_{phase.select}"
    if best is None or phase.select == "last" or scores[criterion] > best.scores[criterion]:
        best = Selection(state.latest, scores)
    return replace(state, selected=best, history=(*state.history[:-1], row))


def _stuck(history: tuple[Row, ...], phase: Phase) -> bool:
    """Whether every client has failed, or every sampled client for several rounds."""
    if len(history[-1]["left_out"]) == len(phase.federation.clients):
        return True
    attempts = [row for row in history if row["clients"]]
    recent = attempts[-PATIENCE:]
    enough = len(recent) == PATIENCE or (len(history) == phase.rounds and recent == attempts)
    return bool(recent) and enough and all(len(r["left_out"]) == r["clients"] for r in recent)
