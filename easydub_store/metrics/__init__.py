"""Pure functions of arrays. Margins are shaped (model, sample) throughout."""
