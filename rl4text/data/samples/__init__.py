"""Rows as samples: prompts, transcripts and pairs."""
