"""Stock agents of TF-Agents."""
