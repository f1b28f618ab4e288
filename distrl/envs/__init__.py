"""Batches of gymnasium envs, and their spaces as specs."""
