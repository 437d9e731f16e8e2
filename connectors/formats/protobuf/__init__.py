"""Protocol Buffers. `format` loads without the protobuf library, and imports the rest when it is used."""
