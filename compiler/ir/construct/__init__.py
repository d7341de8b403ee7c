"""What the builder, and through it the parser, does to its input: types it, limits it and proves it in bounds."""
