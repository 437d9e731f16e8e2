"""The job manager's read-only HTTP server: the dashboard, the JSON API, the health check and Prometheus metrics."""
