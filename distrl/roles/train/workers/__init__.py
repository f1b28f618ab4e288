"""One learner as several processes.

Each samples a share of a batch, and all receive the whole. They then make the same call of the same learner, so they
agree on its statistics and on its number of updates, and only the gradients are shared out. The first worker leads:
it alone has the clock, publishes and saves.
"""
