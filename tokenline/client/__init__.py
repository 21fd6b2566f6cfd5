"""The Python client of the native stream. Its public names are in `tokenline`."""
