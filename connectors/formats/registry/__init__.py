"""The schema registry client, and the wire format that the formats with a registry share."""
