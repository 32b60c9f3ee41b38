"""MP-IB's smoothness loss."""

from torch import Tensor

from sottovoce.methods.objective import Objective, Person, masked_mean


class Smoothness(Objective):
    """Neighbouring windows of one recording should have nearly the same state."""

    name = "smoothness"
    uses_encoder = False
    uses_steps = False
    needs_neighbours = True

    def loss(self, person: Person) -> Tensor:
        """Return the mean squared step between neighbours."""
        squared_steps = person.state.diff(dim=0).square().sum(dim=-1)
        return masked_mean(squared_steps, person.follows[1:].float())
