"""Programs that measure cktune, and that make its shipped ranking."""
