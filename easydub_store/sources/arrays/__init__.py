"""What the axes and columns of a user's arrays mean, and whether they are plausible."""
