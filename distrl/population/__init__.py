"""Which policy plays which agent, and how a population evolves. Nothing here does I/O."""
