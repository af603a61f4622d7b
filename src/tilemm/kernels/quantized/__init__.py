"""What both tensor-core rungs need to read a quantised operand."""
