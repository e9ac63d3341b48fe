"""Run folders: making them, sealing them with a manifest, and reading what a job left."""
