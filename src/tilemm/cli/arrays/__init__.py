"""The arrays that `tilemm run` reads and writes: .npy files, and named ones in .npz and .safetensors files."""

from tilemm.cli.arrays.places import Place
from tilemm.cli.arrays.reading import read_array
from tilemm.cli.arrays.writing import Destinations

__all__ = ["Destinations", "Place", "read_array"]
