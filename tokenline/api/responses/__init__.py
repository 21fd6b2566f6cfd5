"""OpenAI's Responses API: a chat as a list of items, and a store of replies."""
