"""One file per loss. A loss is a pure function that returns a sum."""
