"""From an image's URL to its pixels: `urls` gets the file, and `files` checks and decodes it."""
