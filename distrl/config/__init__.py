"""From gin files (`gin/`) or Python objects (`python/`) to the `RunSpec` that every role works from."""
