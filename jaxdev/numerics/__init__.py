"""Special functions, distribution tails, random streams, small dense algebra and derivatives."""
