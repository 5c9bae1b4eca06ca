"""One rule a file. Each module defines `RULE`; the engine finds them by walking this package."""
