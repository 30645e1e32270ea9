"""Plain torch modules. All take RGB floats in [0, 1] and normalise them themselves."""
