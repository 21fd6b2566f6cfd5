"""The dialects of older servers, kept so that their clients still work."""
