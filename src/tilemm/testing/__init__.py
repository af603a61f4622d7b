"""What "right" means: the reference and the error bounds, which tests and `bench` share."""
