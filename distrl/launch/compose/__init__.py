"""Runs roles in the containers of Docker Compose."""
