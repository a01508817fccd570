"""Telling which columns of a file are channels, which tell the time, and which a model takes."""
