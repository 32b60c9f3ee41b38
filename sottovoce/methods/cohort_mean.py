"""A noised mean of the cohort's embeddings, for a stage of its own before the tasks."""

from torch import Tensor

from sottovoce.methods.objective import Objective, Person


class CohortMean(Objective):
    """Moves the block ``centre`` to the cohort's mean.

    Held vowels lie far from the public speech. Uncentred, every gradient is mostly that offset, and a head
    learns the commoner label's direction in place of what tells people apart.
    """

    name = "cohort_mean"
    uses_encoder = False

    def loss(self, person: Person) -> Tensor:
        """Half the squared distance. A step lands on the mean if the learning rate equals the clip norm."""
        return person.model.centre(person.embedding.detach().mean(dim=0)).square().sum() / 2
