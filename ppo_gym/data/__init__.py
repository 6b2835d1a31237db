"""Data files, their column layouts, chats as tokens, and the held-out split."""
