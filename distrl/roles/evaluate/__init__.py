"""The eval role: plays the weights that the learner puts up, greedily."""
