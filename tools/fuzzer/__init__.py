"""A differential fuzzer: random functions, fused, against the same text run by its own array library.

aims.py       what the planner can choose, and how to lead it there
libraries.py  torch, NumPy and JAX: their arrays, spellings and gradients
drafts.py     a function while it is written, line by line
steps.py      the lines. A new feature of tilemm gets a step there.
cases.py      runs one function both ways, and compares
"""
