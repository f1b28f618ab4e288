import gin
import numpy as np


@gin.configurable
def probe(policy, row):
    plus = np.float32([1])
    return {
        "action_on_plus": policy.act(plus),
        "value": policy.value(plus),
        "twice": np.array([2 * row["return_mean"]]),
        "words": "left out",
    }
