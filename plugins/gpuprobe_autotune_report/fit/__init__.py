"""`autotune fit`: compiling recorded launches for other cards, with no card."""
