"""Reads the script: its bytecode, the objects that it can reach, and its random generators."""
