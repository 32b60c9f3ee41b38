"""MP-IB's orthogonal precision loss, in a form that needs no second person."""

import torch
from torch import Tensor, nn

from sottovoce.methods.objective import Objective, Person, Setup
from sottovoce.models.heads import TRAIT_VALUES
from sottovoce.runtime.codes import STATE_VALUES
from sottovoce.study.objectives import OplSettings


class Opl(Objective):
    """Lowers the squared cross-covariance M of trait and state across the cohort.

    |M|^2 is the maximum over A of 2<A, M> - |A|^2, and that is a mean of one term a person. A and the
    two means are parameters, so they learn about the cohort only through noised gradients.
    """

    name = "opl"
    uses_encoder = False
    uses_steps = False
    settings_type = OplSettings

    def __init__(self, settings: OplSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.trait_mean = nn.Parameter(torch.zeros(TRAIT_VALUES))
        self.state_mean = nn.Parameter(torch.zeros(STATE_VALUES))
        self.left = nn.Parameter(torch.zeros(TRAIT_VALUES, settings.rank))
        self.right = nn.Parameter(torch.eye(settings.rank, STATE_VALUES))

    def loss(self, person: Person) -> Tensor:
        """This person's share of |M|^2, with A held still."""
        return self._bound(person, (self.left @ self.right).detach())

    def helper_loss(self, person: Person) -> Tensor:
        """Raise the bound, and follow the means."""
        trait_error = person.trait.mean(dim=0) - self.trait_mean
        state_error = person.code.mean(dim=0) - self.state_mean
        tracking = trait_error.square().sum() + state_error.square().sum()
        # Dividing by the trait's width keeps this term from using up the clip norm.
        return (tracking - self._bound(person, self.left @ self.right)) / TRAIT_VALUES

    def _bound(self, person: Person, estimate: Tensor) -> Tensor:
        trait, state = person.trait - self.trait_mean.detach(), person.code - self.state_mean.detach()
        return 2 * ((trait @ estimate) * state).sum(dim=-1).mean() - estimate.square().sum()
