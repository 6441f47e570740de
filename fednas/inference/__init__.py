"""Loading, rebuilding and exporting a trained model."""
