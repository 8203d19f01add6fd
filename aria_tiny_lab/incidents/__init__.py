"""The reproduction helpers. Each folder holds its model, its experiment and its figure."""
