"""Data files, their column layouts, and the held-out split."""
