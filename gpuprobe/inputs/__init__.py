"""Files as people save them. Every reader opens its input here."""
