"""NumPy code as it is written: its functions, ufuncs and methods, and the arrays that it makes from nothing."""
