"""Robot episodes as people store them: one reader for each format. None of them imports torch."""
