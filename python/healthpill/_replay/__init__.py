"""A failure's op or block: its file, and `healthpill replay`, which runs it again."""
