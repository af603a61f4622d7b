"""The Program and what it is made of: types, pointwise ops, reductions and primitives. It knows no device."""
