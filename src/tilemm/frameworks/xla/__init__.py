"""The custom call that JAX and TensorFlow share: what it stores, and how it is run."""
