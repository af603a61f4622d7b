"""Rungs 1 to 3, which multiply on the ordinary cores."""
