"""Which policy plays which agent."""
