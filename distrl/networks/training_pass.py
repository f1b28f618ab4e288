"""How a network learns that it is being trained, and tells what that changes apart from the gradients."""

from collections.abc import Callable

from distrl.core.types import Array, Weights

NON_TRAINABLE = ".non_trainable"  # Ends the name of a weight that no optimizer may touch.


class TrainingWeights(dict[str, Array]):
    """The weights that a loss is differentiated by. Any other mapping of weights, such as a copy, means inference."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.moved: Weights = {}  # What networks have assigned to weights, such as running statistics.
        self.penalties: dict[str, Array] = {}  # What each network's regularizers add to the loss.
        self.constraints: dict[str, Callable[[Array], Array]] = {}  # What maps a weight to its value after a step.
