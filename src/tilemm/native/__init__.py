"""The compiled extension: the launcher, and a quick reader of torch tensors."""
