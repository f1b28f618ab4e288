"""From gin files or Python objects to the `RunSpec` that every role works from."""
