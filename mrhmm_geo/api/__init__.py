"""One module for each public function: validation and orchestration."""
