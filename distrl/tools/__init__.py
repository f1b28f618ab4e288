"""What `distrl play`, `plot`, `export` and `presets` do with a run's folder or a config. No role imports it."""
