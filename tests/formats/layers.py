"""The Keras layer that `v1_runs/keras` names."""

import gin
import tensorflow as tf


@gin.configurable
def stored_layer(units=3):
    return tf.keras.layers.Dense(units, "tanh")


def normalized():
    return tf.keras.Sequential([tf.keras.layers.Dense(3), tf.keras.layers.BatchNormalization(momentum=0.5)])
