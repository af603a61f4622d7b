"""Importing this registers the torch op, which loading an exported model needs. A call registers it by itself."""

import tilemm.frameworks.torch.op  # noqa: F401
