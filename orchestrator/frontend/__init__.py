"""Turns what a caller asks for into requests for the engine, and its tokens into output."""
