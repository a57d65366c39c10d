"""How calls on a bound model get along with other ranks and other threads."""
