"""What `distrl play`, `plot` and the export to Minari do with a run's folder. No role imports it."""
