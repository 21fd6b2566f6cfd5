"""HTTP: each dialect turns a body into a `Request`, and events into a reply."""
