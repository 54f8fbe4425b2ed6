"""From the store to a document that explains what happened, by rules and queries alone."""
