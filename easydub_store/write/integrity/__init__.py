"""Finding damage in a store, and mending it."""
