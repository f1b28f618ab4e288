"""Sends what a run has written to an experiment tracker. It reads the folder, so no role depends on the tracker."""
