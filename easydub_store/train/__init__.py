"""Training ResNet9s by the published recipe, and unlearning from them. Modules that need torch are imported late."""
