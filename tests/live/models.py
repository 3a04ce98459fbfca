"""Small TensorFlow programs that know nothing of healthpill, and the pills they should give."""

import numpy as np
import tensorflow.compat.v1 as tf

from reference import assert_pill_of


class Classifier:
    """Its log(softmax) diverges if the learning rate is high."""

    def __init__(self, learning_rate=0.01):
        self.graph = tf.Graph()
        self._random = np.random.RandomState(0)
        with self.graph.as_default():
            self.x = tf.placeholder(tf.float32, [16, 8], name="x")
            self.labels = tf.placeholder(tf.float32, [16, 4], name="labels")
            self.hidden = tf.tanh(self.x @ self._weight("w1", [8, 16]), name="hidden")
            self.probabilities = tf.nn.softmax(self.hidden @ self._weight("w2", [16, 4]), name="p")
            log = tf.log(self.probabilities, name="log")
            self.loss = tf.negative(tf.reduce_sum(self.labels * log), name="loss")
            self.train = tf.train.MomentumOptimizer(learning_rate, 0.9).minimize(self.loss)
            self.initializer = tf.global_variables_initializer()

    def _weight(self, name, shape):
        return tf.Variable(0.3 * self._random.randn(*shape).astype("f4"), name=name)

    def session(self, config=None):
        session = tf.Session(graph=self.graph, config=config)
        session.run(self.initializer)
        return session

    def run(self, session, steps):
        """Trains, and returns some tensors' values at each step."""
        fetches = {t.name: t for t in (self.hidden, self.probabilities, self.loss)}
        return [session.run([fetches, self.train], self._batch())[0] for _ in range(steps)]

    def _batch(self):
        labels = np.eye(4)[self._random.randint(4, size=16)]
        return {self.x: self._random.randn(16, 8), self.labels: labels}


def assert_pill(row, value):
    """Compares a row of `healthpill pills` with what NumPy makes of the value."""
    assert row["shape"] == list(np.shape(value))
    assert_pill_of(value, row)
