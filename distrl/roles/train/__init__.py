"""The learner role: it samples batches, updates policies, and publishes their weights."""
