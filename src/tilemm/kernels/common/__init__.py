"""What every kernel family uses: numbers, arrays, the order of tiles, and the methods of the tensor cores."""
