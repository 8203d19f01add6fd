"""`record`: run a PyTorch model, and keep what each module saw and gave."""
