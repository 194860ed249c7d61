"""`cure`, and the guard of single module calls on which it is built."""
