"""What the package takes from Paddle that Paddle does not publish, and its patches to Paddle."""
