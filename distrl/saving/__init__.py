"""What a run stores: checkpoints and their migrations, replay snapshots, and its records."""
