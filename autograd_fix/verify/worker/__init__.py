"""The process that runs the user's statements.

It may run in another environment, so it imports only the standard library, torch, numpy and, relatively, itself.
"""
