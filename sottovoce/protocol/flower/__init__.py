"""All that knows Flower's internals, and the reason that Flower's version is pinned.

The rest of Sottovoce uses only Flower's public Message API. A new Flower needs changes here alone.
"""
