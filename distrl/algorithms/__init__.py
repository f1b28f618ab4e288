"""One file per algorithm, and the maths they share."""
