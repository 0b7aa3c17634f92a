"""Programs for working on Baton. They are not installed with it."""
