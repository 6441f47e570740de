"""Finding a dataset's image files, by walking its folders or by reading its table."""
