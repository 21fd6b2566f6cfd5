"""`tokenline batch`: runs a file of requests in OpenAI's batch format, and can resume it."""


class BatchError(Exception):
    """A fault that stops the whole run, as opposed to one line. The message is one line."""
