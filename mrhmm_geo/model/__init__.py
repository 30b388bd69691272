"""The trained model, its file schema and migrations."""
