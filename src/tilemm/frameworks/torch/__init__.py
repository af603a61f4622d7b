"""torch's compiler, exporter, dispatch modes and DTensor."""
