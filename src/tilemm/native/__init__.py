"""The compiled extension: the launcher, XLA's way to it, and a quick reader of torch tensors."""
