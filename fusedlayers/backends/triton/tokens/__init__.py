"""Finds, moves and embeds the real tokens of a padded batch."""
