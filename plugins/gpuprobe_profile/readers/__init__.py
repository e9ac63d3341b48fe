"""A module for each format that the plugin reads."""
