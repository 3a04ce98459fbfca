"""The parts of the Keras callback."""
