"""Large batches of hard problems, each checked independently of the code that fitted it."""
