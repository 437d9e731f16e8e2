"""The implementation of `tidegate.testing`."""
