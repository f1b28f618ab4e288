"""For simulators that own their loop: the client that they call, and the port at which a collector takes them."""
