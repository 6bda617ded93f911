"""Other libraries' stores, each presented as a sink that can only be read."""
