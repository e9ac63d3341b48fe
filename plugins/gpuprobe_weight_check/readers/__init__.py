"""Checkpoints and manifests as people save them: a module for each format."""
