"""Inter-process messages, serialization and transport."""
