"""Everything that knows about Reverb."""
