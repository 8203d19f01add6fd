"""What the commands do: start things, and hand what they record to the diagnosis."""
