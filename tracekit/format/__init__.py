"""Everything that is stored: arrays, the manifest, checkpoints, and how values are encoded."""
