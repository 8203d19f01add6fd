"""Everything about quantised models: their formats, their exact references, and the two questions about them."""
