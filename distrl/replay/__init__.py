"""Tables, and the items, weights and messages that go through them."""
