"""How a network learns that it is being trained, and tells what that changes apart from the gradients."""

from distrl.core.types import Array, Weights

NON_TRAINABLE = ".non_trainable"  # Ends the name of a weight that no optimizer may touch.


class TrainingWeights(dict[str, Array]):
    """The weights that a loss is differentiated by. Any other mapping of weights, such as a copy, means inference."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.moved: Weights = {}  # The next values of running statistics.
        self.penalties: dict[str, Array] = {}  # What each network's regularizers add to the loss.
