"""Cluster start-up, and clients that connect to a cluster."""
