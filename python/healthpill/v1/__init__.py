"""The native API's messages."""
