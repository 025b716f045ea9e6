"""The statements that a trace is lowered to, and the passes that rewrite them."""
