"""The native stream: each event is one line of JSON."""
