"""Each family's resizing and token layout, one file a family."""
