"""Starting, watching and ending ranks, and the interface of an engine that runs on them."""
