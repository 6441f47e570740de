"""What the server makes of the clients' average. A rule moves w, and nothing else.

α and BN's statistics stay plain averages: with momentum, a variance could turn negative.
"""

from torch import Tensor

from fednas.options import BelowOne, Component, Positive

RuleState = dict[str, Tensor]  # a value of each kind for every element of w


class ServerRule(Component):
    """FedAvg. A subclass's fields are the `server.*` keys."""

    def initial_state(self) -> dict[str, float]:
        """What each kind of state starts at. It lives in the checkpoint, and is never sent."""
        return {}

    def step(self, weights: Tensor, change: Tensor, state: RuleState) -> Tensor:
        """The next w, as a flat float64 vector. `change` is the average less `weights`.

        Assign the next state to `state`.
        """
        return weights + change


class FedAvgM(ServerRule):
    """Hsu et al., 2019."""

    lr: Positive = 1.0
    momentum: BelowOne = 0.9

    def initial_state(self) -> dict[str, float]:
        return {"m": 0.0}

    def step(self, weights: Tensor, change: Tensor, state: RuleState) -> Tensor:
        state["m"] = self.momentum * state["m"] + change
        return weights + self.lr * state["m"]


class FedAdam(ServerRule):
    """Reddi et al., 2021. As there, it has no correction for bias."""

    lr: Positive = 0.01
    momentum: BelowOne = 0.9
    beta2: BelowOne = 0.99
    tau: Positive = 0.001

    def initial_state(self) -> dict[str, float]:
        return {"m": 0.0, "v": self.tau**2}

    def step(self, weights: Tensor, change: Tensor, state: RuleState) -> Tensor:
        state["m"] = self.momentum * state["m"] + (1 - self.momentum) * change
        state["v"] = self.second_moment(state["v"], change.square())
        return weights + self.lr * state["m"] / (state["v"].sqrt() + self.tau)

    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return self.beta2 * v + (1 - self.beta2) * square


class FedYogi(FedAdam):
    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return v - (1 - self.beta2) * square * (v - square).sign()


FEDAVG = ServerRule.model_validate({"name": "fedavg", "_target_": f"{__name__}.ServerRule"})
