"""The backend of torch.compile: passes over Inductor's graphs, which put tilemm's op in place of regions."""
