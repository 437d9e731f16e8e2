"""`Job` and the stream types. They validate arguments and build logical nodes, and choose no operator."""
