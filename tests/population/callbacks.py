import gin
import numpy as np

CALLS = []


@gin.configurable
def probe(policy, row):
    CALLS.append(row)
    if len(CALLS) == 1:
        raise KeyError("too early")
    return {"action_on_plus": policy.act(np.float32([1])), "twice": 2 * row["return_mean"], "words": "left out"}
