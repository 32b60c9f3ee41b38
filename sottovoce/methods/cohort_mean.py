"""Centring by gradient steps, which stored studies of held vowels name. New ones use ``privacy.centring``."""

from torch import Tensor

from sottovoce.methods.objective import Objective, Person


class CohortMean(Objective):
    """Moves the block ``centre`` to the cohort's mean.

    Held vowels lie far from the public speech. Uncentred, every gradient is mostly that offset, and a head
    learns the commoner label's direction in place of what tells people apart.
    """

    name = "cohort_mean"
    uses_encoder = False
    uses_steps = False

    def loss(self, person: Person) -> Tensor:
        """Return half the squared distance to the centre.

        A step lands on the mean if the learning rate equals the clip norm.
        """
        return person.model.centre(person.embedding.detach().mean(dim=0)).square().sum() / 2
