"""Worker supervision, and the components that run inside a worker."""
