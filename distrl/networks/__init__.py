"""Networks as pure functions of named weights, which run on NumPy or TensorFlow."""
