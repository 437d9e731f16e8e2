"""The SQL front end: text is parsed, bound to relations, and lowered to the nodes that the DataStream API builds."""
