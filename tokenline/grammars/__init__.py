"""Compiles a request's schemas and patterns to a grammar, and computes token masks from it.

llguidance can overflow its stack, fill memory or run for minutes on a schema, and cannot be
interrupted. So `compiler` has each new grammar built and tested in a `sandbox` process first. Only
a grammar that passed there reaches a runner, which follows it with a `matcher`.

Nothing is imported here, so that the sandbox starts fast.
"""
