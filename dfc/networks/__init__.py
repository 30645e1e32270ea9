"""Plain torch modules. All take RGB floats in [0, 1] and normalise them themselves."""

import sys

if "wandb" not in sys.modules:
    # timm imports W&B wherever it is installed, for its own training script. A deployed guard should not load it.
    sys.modules["wandb"] = None  # type: ignore[assignment]
    try:
        import timm  # noqa: F401
    finally:
        del sys.modules["wandb"]
