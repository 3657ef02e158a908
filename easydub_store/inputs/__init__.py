"""A user's own margins, logits and forget sets, from whatever form they are in."""
