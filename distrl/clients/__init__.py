"""Simulators that own their loop: the port at which a collector takes them, and the client that they call."""
