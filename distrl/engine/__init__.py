"""The engine: the Python that has Reverb and TensorFlow, for a light install that has neither."""
