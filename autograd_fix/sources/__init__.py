"""Finding, decoding and safely writing source files; settings."""
