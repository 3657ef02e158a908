"""Trees and files from outside in, checked arrays out."""
