"""What decides whether a timed candidate may win, and whether its verdict may last."""
