"""The TensorFlow backend. Importing its modules does not import TensorFlow."""
