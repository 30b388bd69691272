"""The `demo` command: a synthetic aerial scene, and a run that classifies it."""
