"""Applies wrappers, and keeps an env's observations, rewards and seeds right beneath them."""
