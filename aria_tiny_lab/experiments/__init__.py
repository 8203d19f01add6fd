"""One file a question. Experiments compute and return DataFrames; they never draw."""
