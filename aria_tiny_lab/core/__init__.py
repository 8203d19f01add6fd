"""What the incidents and the tool both stand on: models, processes, traces, files and errors."""
