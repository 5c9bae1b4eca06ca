"""The part of the probe that lives inside the user's process.

It is loaded by path into environments that lack this package, so it imports only the standard library, torch and,
relatively, its own modules.
"""
