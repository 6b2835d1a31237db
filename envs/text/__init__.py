"""Text generation as a Gymnasium environment."""
