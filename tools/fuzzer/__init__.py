"""A differential fuzzer: random functions, fused, against the same text run by its own array library.

aims.py       what the planner can choose, and how to lead it there
paths.py      the compiler's special paths, and the thresholds that hide them from small cases
libraries.py  torch, NumPy and JAX: their arrays, spellings and gradients
drafts.py     a function while it is written, line by line
writing.py    its first products, and the choice of its other lines
steps/        those lines. A new feature of tilemm gets a step there.
series.py     what each case of a run aims at
cases.py      runs one function both ways, and compares
shrinking.py  shortens a function that fails
workers.py    the processes in which cases run
"""
