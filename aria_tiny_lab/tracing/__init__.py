"""Recording a run, and the trace file."""
