"""The collect role: pull weights, step the envs, write items."""
