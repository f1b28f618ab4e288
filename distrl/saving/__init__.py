"""What a run stores: checkpoints, replay snapshots, SavedModels and the summary."""
