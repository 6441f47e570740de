"""A study across machines: its certificates, its NATS server, and both ends of the line."""
