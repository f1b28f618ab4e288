"""The train role: sample, update, publish."""
