"""Training networks by a recipe, and unlearning from them. Modules that need torch are imported late."""
