"""The value graph that every rule queries. Nothing here runs user code or imports torch."""
