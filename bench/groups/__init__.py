"""What layer groups save and cost, with Gemma 3's shapes on the real manager."""
