"""A store's values in forms that other tools read without this package."""
