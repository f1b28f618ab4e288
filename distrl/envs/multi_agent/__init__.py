"""Envs with several agents, which act at once or in turns."""
