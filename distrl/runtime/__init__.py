"""What the roles are built from: config, driver, heartbeats, checkpoints and metrics."""
