"""Maps a fused group onto blocks, threads and vectors."""
