"""The collector, the learner, the evaluator and the replay server, and the runner that steps a role."""
