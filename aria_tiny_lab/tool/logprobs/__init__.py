"""Judge runs that are known only by their outputs: arrays, saved replies and live servers."""
