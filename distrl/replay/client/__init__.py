"""A client for Reverb's gRPC service that needs no TensorFlow."""
