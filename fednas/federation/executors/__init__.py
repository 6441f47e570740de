"""Places to carry out tasks. With the same thread count, all give the same bits."""
