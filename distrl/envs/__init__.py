"""Batches of gymnasium and PettingZoo envs, and their spaces as specs."""
