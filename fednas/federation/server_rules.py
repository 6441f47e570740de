"""Server optimizers: rules that move the global weights, given the average of the clients' weights.

A rule moves only the network's weights. The architecture parameters α and BatchNorm's statistics
stay plain averages: with momentum, a variance could turn negative.
"""

from torch import Tensor

from fednas.options import BelowOne, Component, Positive

# A rule's buffers by name, such as "m" for momentum. Each has one value for every weight.
RuleState = dict[str, Tensor]


class ServerRule(Component):
    """FedAvg's rule, and the base of all others. A subclass's fields are `server.*` settings."""

    def initial_state(self) -> dict[str, float]:
        """Return the name of each buffer that the rule needs, with the value that it starts at.

        Buffers are stored in the checkpoint, and never sent to clients.
        """
        return {}

    def step(self, weights: Tensor, change: Tensor, state: RuleState) -> Tensor:
        """Return the next global weights, in the shape of `weights`.

        Args:
            weights: The current global weights, as a flat float64 vector.
            change: The clients' average minus `weights`.
            state: The rule's buffers, each shaped like `weights`. Assign their next values to it.
        """
        return weights + change


class FedAvgM(ServerRule):
    """FedAvg with momentum on the server (Hsu et al., 2019)."""

    lr: Positive = 1.0
    momentum: BelowOne = 0.9

    def initial_state(self) -> dict[str, float]:
        """Start the momentum buffer at zero."""
        return {"m": 0.0}

    def step(self, weights: Tensor, change: Tensor, state: RuleState) -> Tensor:
        """Add `change` (the clients' average minus `weights`) to the momentum, and follow that."""
        state["m"] = self.momentum * state["m"] + change
        return weights + self.lr * state["m"]


class FedAdam(ServerRule):
    """Adam on the server (Reddi et al., 2021). As in that paper, it has no bias correction."""

    lr: Positive = 0.01
    momentum: BelowOne = 0.9
    beta2: BelowOne = 0.99
    tau: Positive = 0.001

    def initial_state(self) -> dict[str, float]:
        """Start the first moment at zero, and the second at τ²."""
        return {"m": 0.0, "v": self.tau**2}

    def step(self, weights: Tensor, change: Tensor, state: RuleState) -> Tensor:
        """Take an Adam step along `change`, which is the clients' average minus `weights`."""
        state["m"] = self.momentum * state["m"] + (1 - self.momentum) * change
        state["v"] = self.second_moment(state["v"], change.square())
        return weights + self.lr * state["m"] / (state["v"].sqrt() + self.tau)

    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        """Return the next second moment, from the current one `v` and the change's `square`."""
        return self.beta2 * v + (1 - self.beta2) * square


class FedYogi(FedAdam):
    """FedAdam with Yogi's additive update of the second moment (Reddi et al., 2021)."""

    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        """Return the next second moment, from the current one `v` and the change's `square`."""
        return v - (1 - self.beta2) * square * (v - square).sign()


FEDAVG = ServerRule.model_validate({"name": "fedavg", "_target_": f"{__name__}.ServerRule"})
