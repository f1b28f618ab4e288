"""Runs policies in envs, for collectors, eval and tools."""
