"""Apache Avro, decoded to columns and encoded from them by native code."""
