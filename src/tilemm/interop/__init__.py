"""One adapter for each array library. None imports its library before an array from it arrives."""
