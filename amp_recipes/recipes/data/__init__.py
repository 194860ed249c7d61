"""The recipes' data: bundled sample images, or the user's own files."""
