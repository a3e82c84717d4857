"""The kinds of check. Each records part of a live step, replays it, and returns what it observed."""
