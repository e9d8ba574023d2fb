"""The state of a watched clustering, and changing its result in place."""
